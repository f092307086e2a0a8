# Every call of rustc comes through here, since whatever Cargo's own settings say about flags, a
# project's .cargo/config.toml or a backend's RUSTFLAGS would replace.

[ -z "${BUILDKIT_SLOT-}" ] || exec "$BUILDKIT_SLOT" "$0" "$@"

# Whether the caller of the build asked for this, and not the project.
is_wanted() {
    case $1 in *=native) return 1 ;; esac
    case " $RUSTFLAGS " in *"$1 "*) return 0 ;; esac
    return 1
}

leave_out() {
    [ -z "$CARGO_PRIMARY_PACKAGE" ] || echo "buildkit: leaving out -C $1" >&2
}

# Prints what a call depends on, beside the source files that rustc lists afterwards.
describe_call() {
    printf '%s\n' "$@"
    cat "$0"
    env | grep -viE '^((CARGO_)?MAKEFLAGS|CCACHE_[a-z]*|[a-z]*_proxy)=' | sort
    previous=
    for word do
        case $previous$word in
        -Ldependency=*) ;; # each crate in there that counts has its hash in an --extern
        --extern*=*) sha256sum "${word#*=}" ;;
        -L?*) word=${word#-L} && digests "${word#*=}" -maxdepth 1 ! -name '*.so*' ;;
        esac
        case $word in -L | --extern) previous=$word ;; *) previous= ;; esac
    done
    # A macro may read without telling: generated files, or the project's if a variable names them.
    [ -z "$OUT_DIR" ] || digests "$OUT_DIR"
    env | sed -n 's|^[^=]*=/|/|p' | sort -u | while read -r path; do
        stable_name "$path" | { read -r name; case $name in .*) digests "$path" ;; esac; }
    done
}

digests() { find -L "$@" -type f -exec sha256sum {} + | sort; }

# Copies the last result for this crate if all its inputs have the same contents, or else compiles
# and keeps it. Cargo starts from an empty folder, so every build script still runs.
compile_or_reuse() {
    key=$(describe_call "$@" 2>&1 | sha256sum | cut -c-64)
    kept=$CARGO_BUILD_BUILD_DIR/kept/$CARGO_CRATE_NAME$suffix
    if sha256sum --check --status "$kept/$key" 2>/dev/null && cp "$kept"/*"$suffix"* "$out"; then
        cat "$kept/messages" >&2
        return
    fi
    rm -rf "$kept" && mkdir -p "$kept" || return
    # Cargo follows the messages as they come, to start the next crate early.
    { ("for_$machine" "$@") 2>&1 || : >"$kept/failed"; } | tee "$kept/messages" >&2 || return
    [ ! -e "$kept/failed" ] || return
    cp "$out"/*"$suffix"* "$kept" && sums=$(digests "$kept") && sources=$(
        sed -n '/^#/d; s/\\ / /g; s/:$//p' "$kept"/*.d | xargs -d '\n' sha256sum --
    ) && printf '%s\n' "$sums" "$sources" >"$kept/new" && mv "$kept/new" "$kept/$key"
    return 0
}

machine=host joined= previous= out= suffix=
for word do
    shift
    [ "$word" = -C ] && joined=-C && continue
    word=$joined$word joined=
    [ "$previous" != --out-dir ] || out=$word
    previous=$word
    case $word in
    -Cextra-filename=*) suffix=${word#*=} ;;
    --target | --target=*) machine=target ;;
    -Clinker=*) continue ;;
    -Ctarget[-_]cpu=*)
        is_wanted "${word#-C}" || { leave_out "${word#-C}"; continue; }
        cpu= ;;
    -Ctarget[-_]feature=*+*)
        is_wanted "${word#-C}" || { leave_out "${word#-C}"; continue; } ;;
    -Cmetadata=*)
        # It goes into every symbol's name, and Cargo derives it from absolute paths.
        word=-Cmetadata=$(stable_name "$CARGO_MANIFEST_DIR")-$CARGO_PKG_VERSION ;;
    esac
    set -- "$@" "$word"
done
set -- "$@" ${OUT_DIR:+"--remap-path-prefix=$OUT_DIR=generated/$CARGO_PKG_NAME"}

# Only fetched crates are kept. A macro in the project's own may read any file without telling.
case $(stable_name "$CARGO_MANIFEST_DIR") in
crates/*) [ -n "$CARGO_BUILD_BUILD_DIR" ] && [ -n "$out" ] && [ -n "$suffix" ] &&
    { compile_or_reuse "$@"; exit; } ;;
esac
"for_$machine" "$@"
