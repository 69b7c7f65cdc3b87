# shellcheck shell=bash
# Makes a copy of a dependency with a few lines changed. Source it from the repository's root.

# source_of CRATE: where Cargo keeps a dependency.
source_of() {
    cargo metadata --locked --format-version 1 --features cuda,vulkan |
        grep -o "\"manifest_path\":\"[^\"]*/$1-[0-9][^\"/]*/" | cut -d'"' -f4
}

# edited_copy CRATE FOLDER FILE SED_SCRIPT: an existing copy keeps its times, and so its build.
edited_copy() {
    local original
    original=$(source_of "$1")
    if ! sed "$4" "$original/$3" | cmp -s - "$2/$3"; then
        rm -rf "$2"
        cp -r "$original" "$2"
        sed -i "$4" "$2/$3"
    fi
    if cmp -s "$original/$3" "$2/$3"; then
        echo "$0: $1 has changed, and the edit of its $3 does not apply" >&2
        return 1
    fi
}
