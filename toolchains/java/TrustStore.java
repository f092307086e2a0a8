import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.io.InputStream;
import java.io.OutputStream;
import java.security.KeyStore;
import java.security.cert.Certificate;
import java.security.cert.CertificateFactory;

/** Usage: TrustStore PEM STORE. keytool would take a second for each certificate. */
public class TrustStore {
    public static void main(String[] arguments) throws Exception {
        KeyStore store = KeyStore.getInstance("JKS"); // which can be read with no password
        store.load(null, null);
        try (InputStream pem = new FileInputStream(arguments[0]);
                OutputStream written = new FileOutputStream(arguments[1])) {
            for (Certificate each : CertificateFactory.getInstance("X.509").generateCertificates(pem)) {
                store.setCertificateEntry("authority-" + store.size(), each);
            }
            store.store(written, new char[0]);
        }
    }
}
