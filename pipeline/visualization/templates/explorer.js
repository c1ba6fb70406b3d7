"use strict";

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const [channels, height, width] = data.shape;

function decodeArray(base64, ArrayType) {
  const characters = atob(base64);
  const bytes = new Uint8Array(characters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
  return new ArrayType(bytes.buffer);
}

// Children that are strings become text nodes, so a class name is never read as HTML.
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function selectButton(group, selectedIndex) {
  [...group.children].forEach((button, i) => button.setAttribute("aria-pressed", i === selectedIndex));
}

function paintCanvas(canvas, rows, columns, getColor) {
  Object.assign(canvas, { height: rows, width: columns });
  const image = new ImageData(columns, rows);
  for (let i = 0; i < rows * columns; i++) image.data.set([...getColor(i), 255], 4 * i);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

const layers = data.decoder.map((layer) => ({
  weights: decodeArray(layer.weights, layer.bytesPerWeight === 1 ? Int8Array : Int16Array),
  scales: decodeArray(layer.scales, Float32Array),
  biases: decodeArray(layer.biases, Float32Array),
}));

// The dense decoder: ReLU layers and a final sigmoid. Returns pixels in [0, 1] as [C, H, W].
function runDecoder(masked) {
  return layers.reduce((inputs, { weights, scales, biases }, depth) => {
    const nonzeroIndices = [...inputs.keys()].filter((i) => inputs[i] !== 0);
    return biases.map((bias, row) => {
      let sum = 0;
      for (const i of nonzeroIndices) sum += weights[row * inputs.length + i] * inputs[i];
      sum = sum * scales[row] + bias;
      return depth < layers.length - 1 ? Math.max(sum, 0) : 1 / (1 + Math.exp(-sum));
    });
  }, masked);
}

function showCapsule(capsules, label) {
  const capsuleDim = capsules.length / data.classes.length;
  const sliders = Array.from({ length: capsuleDim }, () =>
    createElement("input", { type: "range", min: -data.maxOffset, max: data.maxOffset, step: 0.01, value: 0 }));
  const outputs = sliders.map(() => createElement("output"));

  function redraw() {
    const masked = new Float32Array(capsules.length);
    sliders.forEach((slider, i) => {
      const index = label * capsuleDim + i;
      masked[index] = capsules[index] + slider.valueAsNumber;
      outputs[i].textContent = masked[index].toFixed(2);
    });
    const pixels = runDecoder(masked);
    paintCanvas(getElement("reconstruction"), height, width, (i) =>
      [0, 1, 2].map((c) => 255 * pixels[(channels < 3 ? 0 : c) * height * width + i]));
  }

  getElement("sliders").replaceChildren(
    ...sliders.map((slider, i) => createElement("label", {}, String(i), slider, outputs[i])));
  getElement("sliders").oninput = redraw;
  getElement("reset").onclick = () => showCapsule(capsules, label);
  selectButton(getElement("scores"), label);
  redraw();
}

function showCouplings(example) {
  const [rows, columns] = data.grid;
  const values = decodeArray(example.couplings, Int8Array);
  const createMap = (index) => paintCanvas(createElement("canvas"), rows, columns, (i) => {
    const deviation = values[index * rows * columns + i] / 127;
    return (deviation > 0 ? [178, 24, 43] : [33, 102, 172]).map((c) => 255 + (c - 255) * Math.abs(deviation));
  });
  const names = example.outputIndices.map((j) => (data.hasHiddenLayers ? `hidden ${j}` : data.classes[j]));
  const iterationCount = values.length / (rows * columns * names.length);
  getElement("couplings").replaceChildren(...names.map((name, j) =>
    createElement("figure", {}, createElement("figcaption", {}, name),
      ...Array.from({ length: iterationCount }, (_, t) => createMap(t * names.length + j)))));
  getElement("scale").textContent = "The fraction of each position's output that is routed to a capsule, "
    + "in each routing iteration from left to right. "
    + `White is the uniform coupling, ${example.uniform.toPrecision(2)}; `
    + `full red and blue are ${example.maxDeviation.toPrecision(2)} above and below it.`;
}

function showExample(index) {
  const example = data.examples[index];
  const capsules = decodeArray(example.capsules, Float32Array);
  const scores = example.scores;
  getElement("input").src = getElement("examples").children[index].firstChild.src;
  const formatClasses = (classes) => classes.map((j) => data.classes[j]).join(", ") || "no class";
  getElement("truth").textContent = `True: ${formatClasses(example.truth)}. Predicted: ${formatClasses(example.predicted)}.`;
  getElement("scores").replaceChildren(...data.classes.map((name, j) =>
    createElement("button", { title: name, onclick: () => showCapsule(capsules, j) },
      createElement("span", {}, name), createElement("progress", { value: scores[j] }), scores[j].toFixed(2))));
  selectButton(getElement("examples"), index);
  showCapsule(capsules, scores.indexOf(Math.max(...scores)));
  getElement("routing").hidden = !example.couplings;
  if (example.couplings) showCouplings(example);
}

getElement("examples").append(...data.examples.map((example, index) =>
  createElement("button", { onclick: () => showExample(index), className: example.isCorrect ? "" : "misclassified" },
    createElement("img", { src: `data:image/png;base64,${example.image}`, alt: `Example ${index + 1}` }))));
showExample(0);
