import java.io.IOException;
import java.io.InputStream;
import java.net.URLEncoder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Set;
import java.util.TreeSet;
import java.util.regex.Pattern;

/**
 * Usage: LoadLibraries FILE. Loads the native libraries on the class path.
 *
 * <p>Each line of the file has, between tabs: the class whose native methods a library implements,
 * if any; the resources that the library needs; and the library's own resource.
 */
public class LoadLibraries {
    private static final Path TEMPORARY = Paths.get(System.getProperty("java.io.tmpdir"));
    private static final Pattern FROM_DYNAMIC_LOADER = Pattern.compile(
            "cannot open shared object|version `|undefined symbol|wrong ELF|invalid ELF"
                    + "|static TLS|Error loading shared library|Error relocating");

    public static void main(String[] arguments) throws IOException {
        boolean failed = false;
        for (String line : Files.readAllLines(Paths.get(arguments[0]))) {
            List<String> fields = Arrays.asList(line.split("\t"));
            String owner = fields.get(0), library = fields.get(fields.size() - 1);
            System.out.println("load " + library);
            try {
                if (owner.isEmpty() || !loadedBy(owner, library)) {
                    loadDirectly(fields.subList(1, fields.size()));
                }
            } catch (LinkageError | RuntimeException error) {
                describe(error);
                failed = true;
            }
        }
        System.exit(failed ? 1 : 0); // a library may have started threads
    }

    /** Only the jar's own code shows what it unpacks, and so what the library finds beside it. */
    private static boolean loadedBy(String owner, String library) throws IOException {
        Set<String> before = unpackedLibraries();
        try {
            Class.forName(owner);
        } catch (ClassNotFoundException | LinkageError | RuntimeException error) {
            if (isFaultOfItsLoader(error)) {
                throw new LinkageError(owner + " cannot load it", error);
            }
            List<String> causes = causes(error);
            System.out.println("  not through its class: " + causes.get(causes.size() - 1));
            return false;
        }
        Set<String> after = unpackedLibraries();
        String name = library.substring(library.lastIndexOf('/') + 1);
        // Many loaders give their copy a random name.
        boolean loaded = !before.containsAll(after) || after.stream().anyMatch(each -> each.endsWith(name));
        if (loaded) {
            System.out.println("  through " + owner);
        }
        return loaded;
    }

    /** It is not if classes are absent, or if the class leaves the unpacking to its user. */
    private static boolean isFaultOfItsLoader(Throwable error) {
        Throwable root = error;
        while (root.getCause() != null) {
            root = root.getCause();
        }
        if (causes(error).stream().anyMatch(each -> FROM_DYNAMIC_LOADER.matcher(each).find())) {
            return true;
        }
        if (root instanceof UnsatisfiedLinkError) {
            return Arrays.toString(root.getStackTrace()).contains("org.bytedeco.javacpp.Loader");
        }
        return !(root instanceof ClassNotFoundException);
    }

    private static void loadDirectly(List<String> resources) throws IOException {
        List<Path> files = new ArrayList<>();
        for (String resource : resources) {
            // With no locale, Java opens only names in ASCII.
            String name = URLEncoder.encode(resource, "UTF-8").replace("%2F", "/").replace("%2B", "+");
            Path file = TEMPORARY.resolve("unpacked").resolve(name);
            if (!Files.exists(file)) {
                Files.createDirectories(file.getParent());
                try (InputStream content = ClassLoader.getSystemResourceAsStream(resource)) {
                    Files.copy(content, file);
                }
            }
            files.add(file);
        }
        System.out.println("  with System.load");
        files.forEach(file -> System.load(file.toString()));
    }

    private static Set<String> unpackedLibraries() throws IOException {
        Set<String> found = new TreeSet<>();
        Path maps = Paths.get("/proc/self/maps");
        for (String line : Files.exists(maps) ? Files.readAllLines(maps) : new ArrayList<String>()) {
            String[] fields = line.split(" +", 6);
            if (fields.length == 6 && fields[1].contains("x") && fields[5].startsWith(TEMPORARY + "/")) {
                found.add(fields[5].replace(" (deleted)", ""));
            }
        }
        return found;
    }

    private static List<String> causes(Throwable error) {
        List<String> causes = new ArrayList<>();
        for (Throwable each = error; each != null; each = each.getCause()) {
            causes.add(each.toString());
        }
        return causes;
    }

    private static void describe(Throwable error) {
        System.out.println("  " + String.join("\n  Caused by: ", causes(error)));
    }
}
