// The data that data.py writes, with its tables looked up.

function readModel(data) {
  const words = data.words.flat();
  const word = (place) => words[place];
  const figures = data.figures.map((figure, at) => ({ ...figure, at }));

  function readNode([name, operator, module, within, path, reads, writes]) {
    return {
      name: word(name),
      operator: word(operator),
      module: word(module),
      within: word(within),
      path,
      reads: reads.map(word),
      writes: writes.map(word),
    };
  }

  function readPart([module, operator, names, ...figures]) {
    const path = word(module) ? word(module).split(".") : [];
    return { path, operator: word(operator), names: names.map(word), figures };
  }

  return {
    ...data,
    words,
    figures,
    figure: Object.fromEntries(figures.map((figure) => [figure.key, figure])),
    formulas: readFormulas(data.formulas),
    start: new Map(data.start.map(([name, size]) => [name, BigInt(size)])),
    nodes: data.nodes.map(readNode),
    parts: data.parts.map(readPart),
    shapes: data.shapes.map(([text, legend, type, dims]) => ({ text, legend: legend.map(word), type, dims })),
  };
}
