expect() {
  got=$(python3 words.py "${@:2}" <<< "The zoo, the ant, THE bee; zoo bee." | tr '\n' ,; echo "exit ${PIPESTATUS[0]}")
  [[ $got == "$1" ]] || { echo "words.py ${*:2} gave '$got', not '$1'"; exit 1; }
}

expect "ant 1,bee 2,the 3,zoo 2,exit 0"
expect "the 3,bee 2,exit 0" --top 2
expect "the 3,bee 2,zoo 2,ant 1,exit 0" --top 9
expect "exit 0" --top 0
expect "exit 2" --top -1
