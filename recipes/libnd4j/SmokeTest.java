import java.util.Arrays;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.linalg.ops.transforms.Transforms;

/** Computes through BLAS, libnd4j's loops and its declarable ops, and checks each result. */
public class SmokeTest {
    public static void main(String[] arguments) {
        System.out.println("backend: " + Nd4j.getBackend().getClass().getSimpleName());
        for (DataType type : new DataType[] {DataType.FLOAT, DataType.DOUBLE}) {
            INDArray a = Nd4j.createFromArray(new double[][] {{1, 2, 3}, {4, 5, 6}}).castTo(type);
            check("mmul", a.mmul(a.transpose()), 14, 32, 32, 77);
            check("add", a.add(a), 2, 4, 6, 8, 10, 12);
            check("sum", a.sum(0), 5, 7, 9);
            check("argMax", a.argMax(1), 2, 2);
            check("exp", Transforms.exp(a.getRow(0)), Math.exp(1), Math.exp(2), Math.exp(3));
            check("softmax", Transforms.softmax(Nd4j.zeros(type, 1, 4)), .25, .25, .25, .25);
            check("concat", Nd4j.concat(0, a.getRow(1), a.getRow(0)), 4, 5, 6, 1, 2, 3);

            // Large enough to be shared between threads.
            INDArray ones = Nd4j.ones(type, 300, 300);
            check("large mmul", ones.mmul(ones).mean(), 300);
            System.out.println(type + ": matrix products and six ops are right");
        }
    }

    private static void check(String op, INDArray result, double... expected) {
        double[] values = result.castTo(DataType.DOUBLE).dup('c').data().asDouble();
        boolean right = values.length == expected.length;
        for (int i = 0; right && i < values.length; i++) {
            right = Math.abs(values[i] - expected[i]) <= 1e-4 * Math.abs(expected[i]);
        }
        if (!right) {
            throw new AssertionError(
                    op + " gave " + Arrays.toString(values) + ", not " + Arrays.toString(expected));
        }
    }
}
