# shellcheck shell=bash
# Gets Debian's packages: installed into the build root, or only unpacked. Runs inside that root.

# A guest runs from the build root, so it holds this shared, and an installation holds it alone.
ROOT_LOCK=/cache/root.lock

# Debian's own virtme-ng has only the shell init, which doubles the boot time.
VIRTME_VERSION=1.42

# Backports may have gone, which must not stop the rest. Apt would not wait for another run's update.
update_lists() {
    flock /var/lib/apt apt-get update -q ||
        say "apt-get update failed in part; trying the lists at hand"
}

# install_packages PACKAGE...
install_packages() (
    flock 8
    dpkg --configure -a
    update_lists
    apt-get install -qy --no-install-recommends -o Dpkg::Options::=--force-unsafe-io "$@"
    apt-get clean
) 8>"$ROOT_LOCK"

install_virtme() {
    python3 -m venv --clear /opt/virtme
    /opt/virtme/bin/pip install "virtme-ng==$VIRTME_VERSION"
}

# need GROUP...: installs those groups of packages.txt, unless they are there.
need() {
    local group packages
    for group; do
        read -ra packages < <(sed -n "s/^$group: //p" "$HARNESS/packages.txt")
        step "/cache/groups/$group.done" "${packages[*]}" "Installing the $group packages" \
            install_packages "${packages[@]}"
        [[ $group != guest ]] ||
            step /cache/virtme.done $VIRTME_VERSION "Installing virtme-ng" install_virtme
    done
}

# suite_sources SUITE: prints a sources.list for that Debian release, from our own mirrors.
suite_sources() { sed -n "s/ trixie\(-security\)\? / $1\1 /p" /etc/apt/sources.list; }

# suite_apt SUITE ARCHITECTURE apt-get|apt-cache ARGUMENT...: apt with lists of its own. The
# architecture "source" stands for source packages.
suite_apt() {
    local state=/cache/apt/$1-$2
    mkdir -p "$state/lists/partial" "$state/empty"
    touch "$state/status"
    suite_sources "$1" >"$state/sources.list"
    [[ $2 != source ]] || sed -i 's/^deb /deb-src /' "$state/sources.list"
    "$3" -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts="$state/empty" \
        -o Dir::State::Lists="$state/lists" -o Dir::State::status="$state/status" \
        -o Dir::Cache="$state" -o Acquire::Languages=none -o APT::Sandbox::User=root \
        -o APT::Architecture="$2" -o APT::Architectures="$2" "${@:4}"
}

# unpack_source_package SUITE DIR PACKAGE: unpacks its upstream source, if the mirror has that.
unpack_source_package() (
    cd "$(mktemp -d)" &&
        suite_apt "$1" source apt-get update -q &&
        suite_apt "$1" source apt-get source -q --download-only "$3" &&
        rm -rf "$2.new" && mkdir -p "$2.new" &&
        tar -C "$2.new" --strip-components=1 -xf ./*.orig.tar.*z &&
        mv -T "$2.new" "$2"
)

# unpack_packages SUITE ARCHITECTURE DIR PACKAGE...: installs nothing, and runs no script.
unpack_packages() (
    local debs deb
    debs=$(mktemp -d)
    mkdir -p "$3"
    cd "$debs" || exit
    suite_apt "$1" "$2" apt-get update -q
    suite_apt "$1" "$2" apt-get download -q "${@:4}"
    for deb in *.deb; do
        dpkg -x "$deb" "$3"
    done
    rm -r "$debs"
)
