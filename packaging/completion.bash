# shellcheck shell=bash
# Completes pvroce's programs from what their --help says, so that it cannot fall behind them.
_pvroce() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} word at help words
    local command=("${COMP_WORDS[0]}")
    for ((at = 1; at < COMP_CWORD; at++)); do
        word=${COMP_WORDS[at]}
        if [[ ${command[1]:-} == run && $word == -- ]]; then
            declare -F _command_offset >/dev/null && _command_offset $((at + 1))
            return
        fi
        [[ ${command[0]} == *pvroce && $word =~ ^[a-z][a-z-]*$ && ($at == 1 || ($at == 2 && $previous != vm && ${command[1]:-} == vm)) ]] &&
            command+=("$word")
    done
    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}
    [[ $current == = ]] && current=
    help=$("${command[@]}" --help 2>/dev/null)
    if [[ $previous =~ ^--[a-z-]+$ && $help =~ $previous\ [A-Z]+:\{([a-z0-9,]+)\} ]]; then
        words=${BASH_REMATCH[1]//,/ }
    elif [[ $current == -* ]]; then
        words=$(grep -oE '^ +(-[a-z], ?)? *--[a-z-]+' <<<"$help" | grep -oE -- '--[a-z-]+')
    else
        words=$(sed -nE '/^Subcommands:/I,/^$/s/^  ([a-z-]+) .*/\1/p' <<<"$help")
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}
complete -o default -F _pvroce pvroce pvroced pvroce-9p pvroce-bench
