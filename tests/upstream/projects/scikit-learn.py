from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

features, labels = make_classification(1000, n_redundant=8, class_sep=2, random_state=0)
model = make_pipeline(PCA(5), LogisticRegression(solver="liblinear"))
assert cross_val_score(model, features, labels).mean() > 0.9
