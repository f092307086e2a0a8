#!/bin/sh
# Prints a buildkit profile of this machine. It changes nothing, and needs only a POSIX shell.
#
#     ssh node sh < probe.sh > node.toml
#     srun sh probe.sh [PYTHON] > node.toml

warn() { printf 'probe: %s\n' "$1" >&2; }
fail() { warn "$2"; exit "$1"; }

find_libc() {
    case $arch in
        x86_64) glibc_loader=/lib64/ld-linux-x86-64.so.2 ;;
        aarch64) glibc_loader=/lib/ld-linux-aarch64.so.1 ;;
        *) fail 3 "the architecture $arch is not supported; buildkit knows x86_64 and aarch64" ;;
    esac
    # Either libc can be installed beside the other. The one that runs this shell is the system's.
    libc=glibc libc_version=
    if ! grep -q ld-musl "/proc/$$/maps" 2>/dev/null; then
        libc_version=$({ "$glibc_loader" libc.so.6 || getconf GNU_LIBC_VERSION; } 2>/dev/null |
            sed -n -e '1s/.* version \(2\.[0-9]*\).*/\1/p' -e 's/^glibc \(2\.[0-9]*\).*/\1/p')
    fi
    if [ -z "$libc_version" ]; then
        libc=musl
        libc_version=$("/lib/ld-musl-$arch.so.1" 2>&1 | sed -n 's/^Version \([0-9.]*[0-9]\).*/\1/p')
    fi
    [ -n "$libc_version" ] || fail 3 "this machine has neither glibc nor musl in the usual place"
}

has_flags() {
    for flag; do
        case "$cpu_flags " in *" $flag "*) ;; *) return 1 ;; esac
    done
}

cpu_level() {
    cpu_flags=$(sed -n '/^flags/{p;q;}' /proc/cpuinfo 2>/dev/null)
    if ! has_flags cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3; then echo x86-64
    elif ! has_flags abm avx avx2 bmi1 bmi2 f16c fma movbe xsave; then echo x86-64-v2
    elif ! has_flags avx512bw avx512cd avx512dq avx512f avx512vl; then echo x86-64-v3
    else echo x86-64-v4
    fi
}

# The file that the loader would take for a soname, if there is one.
library_path() {
    if [ "$libc" = glibc ]; then
        LD_PRELOAD=$1 "$glibc_loader" --list libm.so.6 2>/dev/null |
            sed -n "s|^[[:space:]]*$1 => \(.*\) (0x.*|\1|p"
        return
    fi
    {
        printf '%s\n' "${LD_LIBRARY_PATH-}"
        cat "/etc/ld-musl-$arch.path" 2>/dev/null || echo /lib:/usr/local/lib:/usr/lib
        echo
    } | tr : '\n' | while IFS= read -r folder; do
        if [ -n "$folder" ] && [ -f "$folder/$1" ]; then printf '%s\n' "$folder/$1" && break; fi
    done
}

in_version_order() { sort -u -t . -k 1,1n -k 2,2n -k 3,3n; }

# The file that the Python takes for a soname. A conda prefix has its own, which may be older.
pythons_library() {
    [ -n "$python" ] || return 0
    within_limit "$python_exe" -BSc 'import sys
sys.path = [folder for folder in sys.path if folder]
import ctypes
ctypes.CDLL(sys.argv[1])
print(open("/proc/self/maps").read())' "$1" 2>/dev/null | sed -n "\\|/$1[.0-9]*\$|{s|^[^/]*||p;q;}"
}

# Prints `KEY = "NUMBER"` for the newest symbol version of a FAMILY that each of the FILES has.
newest_version() {
    key=$1 family=$2
    shift 2
    for file; do
        [ -r "$file" ] || continue
        tr '\000' '\n' <"$file" | tr -cd '\n -~' | sed -n "s/^${family}_\([0-9][0-9.]*\)\$/\1/p" |
            in_version_order | sed -n '$p'
    done | in_version_order | sed -n "1s/.*/$key = \"&\"/p"
}

# Turns lines into a TOML array.
as_array() { printf '[%s]\n' "$(sed 's/.*/"&"/' | tr '\n' ' ' | sed -e 's/ $//' -e 's/ /, /g')"; }

print_runtime() {
    libstdcxx=$(library_path libstdc++.so.6) libgcc=$(library_path libgcc_s.so.1)
    printf '\n[runtime]\n'
    if [ -z "$libstdcxx" ] || [ -z "$libgcc" ]; then
        echo 'baseline = "libc"'
        present=$(for soname in libgcc_s.so.1 libstdc++.so.6 libz.so.1; do
            [ -z "$(library_path "$soname")" ] || echo "$soname"
        done)
        [ -z "$present" ] || echo "libraries = $(echo "$present" | as_array)"
    else
        echo 'baseline = "manylinux"'
    fi
    # A binary's own RUNPATH decides whether it gets the system's copy or the Python's.
    own_libstdcxx=${libstdcxx:+$(pythons_library libstdc++.so.6)}
    newest_version glibcxx GLIBCXX "$libstdcxx" "$own_libstdcxx"
    newest_version cxxabi CXXABI "$libstdcxx" "$own_libstdcxx"
    newest_version gcc GCC "$libgcc" "${libgcc:+$(pythons_library libgcc_s.so.1)}"
}

within_limit() {
    if timeout 20 true 2>/dev/null; then timeout 20 "$@"; else "$@"; fi
}

python_version() {
    within_limit "$1" -BSc 'import sys; print("python %d.%d.%d" % sys.version_info[:3])' 2>/dev/null |
        sed -n 's/^python \(3\.[0-9.]*\)$/\1/p'
}

# A broken driver can hang nvidia-smi, and its errors go to standard output.
query_gpus() { within_limit nvidia-smi "--query-gpu=$1" --format=csv,noheader 2>/dev/null; }

# Older drivers do not know the field compute_cap, so go by the names of that time.
capability_of() {
    case "$1 " in
        *" K20"* | *" K40"*) echo 3.5 ;;
        *" K80 "*) echo 3.7 ;;
        *" M40 "* | *" M60 "*) echo 5.2 ;;
        *" P100"[\ -]*) echo 6.0 ;;
        *" P4 "* | *" P40 "* | *"GTX 10"[5-8]0*) echo 6.1 ;;
        *V100* | *"TITAN V "*) echo 7.0 ;;
        *" T4 "* | *"RTX 20"[6-8]0* | *"Quadro RTX"* | *"TITAN RTX"*) echo 7.5 ;;
        *A100[\ -]* | *"A30 "*) echo 8.0 ;;
        *"A10 "* | *"A10G "* | *"A40 "* | *"RTX A"[2-6]000* | *"RTX 30"[5-9]0*) echo 8.6 ;;
        *) warn "nvidia-smi gives no compute capability for $1; add it under [gpu]" ;;
    esac
}

print_gpus() {
    command -v nvidia-smi >/dev/null 2>&1 || return 0
    driver=$(query_gpus driver_version | sed -n '/^[0-9][0-9.]*[0-9]$/{p;q;}')
    if [ -z "$driver" ]; then
        warn "nvidia-smi is installed but reports no GPU; is its driver loaded?"
        return
    fi
    compute=$(query_gpus compute_cap | grep '^[0-9][0-9]*\.[0-9]$') ||
        compute=$(query_gpus name | while IFS= read -r name; do capability_of "$name"; done)
    printf '\n[gpu]\n'
    [ -z "$compute" ] || echo "compute = $(echo "$compute" | in_version_order | as_array)"
    echo "driver = \"$driver\""
}

main() {
    export LC_ALL=C
    [ "$(uname -s)" = Linux ] || fail 3 "this is not Linux"
    arch=$(uname -m)
    find_libc
    python_exe=${1:-python3}
    python=$(python_version "$python_exe")
    if [ -z "$python" ]; then
        [ -z "${1-}" ] || fail 2 "$1 is not a working Python 3"
        python_exe=python python=$(python_version python)
    fi

    echo 'format = 1'
    echo "description = \"Probed on $(uname -n | tr -cd 'A-Za-z0-9._-')\""
    echo "arch = \"$arch\""
    [ "$arch" != x86_64 ] || echo "cpu = \"$(cpu_level)\""
    printf '\n[libc]\nkind = "%s"\nversion = "%s"\n' "$libc" "$libc_version"
    [ -z "$python" ] || printf '\n[python]\nversion = "%s"\n' "$python"
    print_runtime
    print_gpus
}

# When the script arrives on standard input, nothing that it starts may read from there.
main "$@" </dev/null
