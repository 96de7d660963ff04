// The search box. A query is shapes, dtypes, numbers, words and quoted text, and a row must have all of them.

const TENSOR = /T\(\[([\d, ]*)\], (\w+)/g;
// [64, 128], (64,), torch.Size([64, 128]), or the start of one that is still being typed.
const BRACKETED = /(?:torch\.size\(|\bt\()?[[({]\s*(\d[\d\s,x×*]*|)(?:[\])}]+|(?<=\d[\s,]*)$)/g;
// 64x128, 64 × 128, 64*128, 64,128 or 64 128.
const BARE = /(?<![\w.-])\d+(?:(?:\s*[,x×*]\s*|\s+)\d+)+(?![\w.])/g;
const LEAST_ID_LENGTH = 6;

const squeezed = (words) => words.toLowerCase().replace(/\s+/g, "");
const dimensions = (words) => (words.match(/\d+/g) ?? []).join(",");

// What a search looks at. It is worked out once for a row, and only when a search needs it.
function searchable(row) {
  if (!row.searched) {
    const tensors = [...(row.tensors ?? row.args).matchAll(TENSOR)];
    const parts = [row.op, row.args, row.name, row.kernel, row.variant, row.status, row.edge, row.condition, row.check, row.verdict, reasonOf(row), row.hardware];
    row.searched = {
      shapes: tensors.map((found) => dimensions(found[1])),
      dtypes: tensors.map((found) => found[2]),
      text: [...parts, ...(row.calls?.keys() ?? [])].join(" ").toLowerCase(),
    };
  }
  return row.searched;
}

function wordTest(word, dtypes) {
  const name = word.replace(/^(torch|tl|np)\./, "").replace(/^fp(?=\d+$)/, "f");
  const alone = (term) => new RegExp(`(?<![\\w.])${term}(?![\\w.])`);
  if (Object.hasOwn(dtypes, name)) {
    const pattern = alone(dtypes[name]);
    return (row) => searchable(row).dtypes.includes(dtypes[name]) || pattern.test(row.args);
  }
  const isId = (row) => word.length >= LEAST_ID_LENGTH && row.id.startsWith(word);
  if (/^\d+$/.test(word)) {
    const pattern = alone(word);
    return (row) => isId(row) || pattern.test(row.args) || pattern.test(row.tensors ?? "");
  }
  return (row) => isId(row) || searchable(row).text.includes(word);
}

// Gives a function that says whether a row matches.
function matcher(query, dtypes) {
  const tests = [];
  const taking = (test) => (found, inner) => {
    tests.push(test(typeof inner === "string" ? inner : found));
    return " ";
  };
  const hasText = (words) => (row) => searchable(row).text.includes(words);
  const hasShape = (words) => {
    const shape = dimensions(words);
    return (row) => searchable(row).shapes.includes(shape);
  };
  const rest = query.toLowerCase().replace(/"([^"]+)"/g, taking(hasText)).replace(BRACKETED, taking(hasShape)).replace(BARE, taking(hasShape));
  tests.push(...rest.split(/[\s,()[\]{}'"]+/).filter(Boolean).map((word) => wordTest(word, dtypes)));
  // Arguments that were pasted have strides and other lists, which are not shapes.
  const pasted = /\bt\(|=/i.test(query) && squeezed(query);
  return (row) => tests.every((test) => test(row)) || (pasted && squeezed(row.args).includes(pasted));
}
