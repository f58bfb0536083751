// Prints JSON Schemas of Grafana's types, and its units. Run it where the packages are installed.
const { readFileSync } = require("node:fs");
const { createRequire } = require("node:module");

const installed = createRequire(`${process.cwd()}/`);
const { createGenerator } = installed("ts-json-schema-generator");
const { createProgram } = installed("typescript");

function schema(folder, type) {
  const path = `node_modules/@grafana/schema/dist/types/raw/${folder}/x/types.gen.d.ts`;
  // Without the browser's and Node's types, which take most of the time to parse.
  const tsProgram = createProgram([path], { lib: ["lib.es5.d.ts"], types: [] });
  return createGenerator({ tsProgram, jsDoc: "none" }).createSchema(type);
}

const kinds = process.argv.slice(2);
// Loading this module would take all of @grafana/data's dependencies.
const formats = readFileSync("package/dist/esm/valueFormats/categories.mjs", "utf8");
console.log(
  JSON.stringify({
    dashboard: schema("dashboard", "Dashboard"),
    panels: Object.fromEntries(kinds.map((kind) => [kind, schema(`composable/${kind}/panelcfg`, "*")])),
    units: [...formats.matchAll(/\bid: "([^"]+)"/g)].map((match) => match[1]),
  }),
);
