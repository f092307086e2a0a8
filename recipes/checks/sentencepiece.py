"""Train a model of characters, and encode and decode a text with it."""

import io

import sentencepiece

model = io.BytesIO()
sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(["good film", "bad plot"]),
    model_writer=model,
    model_type="char",
    num_threads=1,
    minloglevel=2,
)
processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
pieces = processor.encode("good plot")
assert len(pieces) == 10
assert processor.decode(pieces) == "good plot"
