# shellcheck shell=bash
# What the scripts share: installing packages and building. They source it from the top folder.

build=${QUERN_BUILD:-build}

# Debian's names.
# shellcheck disable=SC2034
{
    build_packages=(gcc libc6-dev meson ninja-build pkgconf zlib1g-dev libjansson-dev libpcre2-dev
        libutf8proc-dev libcurl4-openssl-dev nettle-dev libopenblas-dev libvulkan-dev glslc
        libmicrohttpd-dev libhwloc-dev libedit-dev libyaml-dev libjpeg-dev libpng-dev libwebp-dev
        libexif-dev ca-certificates)
    test_packages=(g++ libcmocka-dev python3-pytest python3-pytest-xdist python3-numpy python3-jinja2
        python3-pil mesa-vulkan-drivers vulkan-validationlayers)
}

say() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
}

is_installed() {
    case $1 in
    libcurl4-*-dev) pkg-config --exists libcurl 2>/dev/null ;; # its flavours conflict
    *) dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed ;;
    esac
}

# Installs the packages that are missing. On other systems it can only name them.
need_packages() {
    if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
        say "this needs your system's equivalents of these Debian packages: $*"
        return
    fi
    local package lacking=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q)
    for package; do
        is_installed "$package" || lacking+=("$package")
    done
    ((${#lacking[@]})) || return 0

    say "installing ${lacking[*]}"
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    "${apt[@]}" update >&2 || say "could not refresh the package lists"
    if ! "${apt[@]}" install -y --no-install-recommends "${lacking[@]}" >&2; then
        say "install these packages, then try again: ${lacking[*]}"
        return 1
    fi
}

# Sets up $build. The arguments are options for meson.
configure_quern() {
    if [[ ! -f $build/build.ninja ]]; then
        meson setup "$build" "$@" >&2
    elif (($#)); then
        # An older folder has to learn of new options before they can be set.
        ninja -C "$build" build.ninja >&2 && meson configure "$build" "$@" >&2
    fi
}

# shellcheck disable=SC2120
build_quern() {
    configure_quern "$@" && ninja -C "$build" >&2
}
