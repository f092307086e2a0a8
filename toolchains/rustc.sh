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

machine=host joined=
for word do
    shift
    [ "$word" = -C ] && joined=-C && continue
    word=$joined$word joined=
    case $word in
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
"for_$machine" "$@" ${OUT_DIR:+"--remap-path-prefix=$OUT_DIR=generated/$CARGO_PKG_NAME"}
