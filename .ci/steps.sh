# What the scripts beside this one share. They read it from the root of the repository.
export CI=true CARGO_INCREMENTAL=0
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
rust_version=$(rustc --version | cut -d' ' -f2)

step() {
    printf '\n== [%4d s] %s\n' "$SECONDS" "$*"
    "$@"
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_packages() {
    if ! dpkg -s "$@" >/dev/null 2>&1; then
        step as_root apt-get update -qq
        step as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq --no-install-recommends "$@"
    fi
}

# Gives the folder $2 the standard library of the target $1, for `rustc --sysroot`. Rustup may not be
# there to fetch it, so it is built from conda-forge's source.
build_standard_library() (
    triple=$1 libraries=$2/lib/rustlib/$1/lib
    if compgen -G "$libraries/libstd-*" >/dev/null; then return; fi
    work=$(mktemp -d)
    trap 'rm -r "$work"' EXIT
    micromamba create -qy --no-deps -c conda-forge -p "$work/rust" "rust-src=$rust_version"
    # Cargo looks for the source beside the compiler.
    cp -rn "$(rustc --print sysroot)"/{bin,lib} "$work/rust"
    mkdir -p "$libraries"
    if [[ $triple = *-windows-gnu ]]; then
        # The linker puts these first and last in every program, and cargo does not build them.
        for end in rsbegin rsend; do
            RUSTC_BOOTSTRAP=1 rustc --target "$triple" --emit=obj -o "$libraries/$end.o" \
                "$work/rust/lib/rustlib/src/rust/library/rtstartup/$end.rs"
        done
    fi
    cargo new -q --lib --vcs none "$work/empty"
    PATH=$work/rust/bin:$PATH RUSTC_BOOTSTRAP=1 CARGO_PROFILE_RELEASE_OPT_LEVEL=2 \
        cargo build -q --release -Zbuild-std=std,test --target "$triple" \
        --manifest-path "$work/empty/Cargo.toml" --target-dir "$work/target"
    mv "$work/target/$triple/release/deps"/* "$libraries"
)

# Makes ready to link programs for Windows, and to run them under Wine.
set_up_wine() {
    install_packages wine wine64 gcc-mingw-w64-x86-64-win32
    export WINEPREFIX=$target/wine WINEDEBUG=-all
    # Wine takes the encoding of file names from the locale.
    export LC_ALL=C.UTF-8
    if [ ! -d "$WINEPREFIX" ]; then step wine wineboot --init; fi
}
