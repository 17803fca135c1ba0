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
    cargo new -q --lib --vcs none "$work/empty"
    PATH=$work/rust/bin:$PATH RUSTC_BOOTSTRAP=1 CARGO_PROFILE_RELEASE_OPT_LEVEL=2 \
        cargo build -q --release -Zbuild-std=std,test --target "$triple" \
        --manifest-path "$work/empty/Cargo.toml" --target-dir "$work/target"
    mkdir -p "$libraries"
    mv "$work/target/$triple/release/deps"/* "$libraries"
)
