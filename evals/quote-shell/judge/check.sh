set -eu
script=$PWD/archive.sh
cd "$(mktemp -d)"
mkdir -p "new logs/inner" empty
logs=("plain.log" "two  words.log" "*.log" "-n.log" $'line\nbreak.log')
for name in "${logs[@]}" notes.txt inner/deep.log; do echo "$name" > "new logs/$name"; done

bash "$script" "new logs" "old logs"
for name in "${logs[@]}"; do
  [[ $(cat "old logs/$name") == "$name" && ! -e "new logs/$name" ]] || { echo "not moved: $name"; exit 1; }
done
ls "new logs/notes.txt" "new logs/inner/deep.log"
bash "$script" empty "old logs"
