const titles = require("node:fs").readFileSync(0, "utf8").replace(/\n$/, "").split("\n");
const taken = new Set();

for (const title of titles) {
  const plain = title.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();
  const stem = plain.match(/[a-z0-9]+/g)?.join("-") ?? "untitled";
  let slug = stem;
  for (let number = 2; taken.has(slug); number++) slug = `${stem}-${number}`;
  taken.add(slug);
  console.log(slug);
}
