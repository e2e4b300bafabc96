// Plays the storefront: 50 changes to the catalog and 200 page views, in plain AMQP.
import { randomUUID } from "node:crypto";
import { renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import amqp from "amqplib";

const catalogFile = join(process.env.DATA ?? ".", "catalog.json");
const connection = await amqp.connect(process.env.TWOPOOL_URL ?? "amqp://localhost");
const channel = await connection.createConfirmChannel();
channel.on("return", ({ fields }) => {
  throw new Error(`nothing listens for ${fields.routingKey}: run \`twopool declare\``);
});

function announce(key, data, headers = {}) {
  const options = { persistent: true, mandatory: true, contentType: "application/json", headers };
  channel.publish("amq.topic", key, Buffer.from(JSON.stringify(data)), options);
}

const catalog = [];
for (let number = 0; number < 50; number++) {
  catalog.push({ name: `product ${number}`, category: number % 2 ? "tea" : "coffee" });
  writeFileSync(`${catalogFile}.new`, JSON.stringify(catalog));
  renameSync(`${catalogFile}.new`, catalogFile);
  announce("catalog.changed", {});
}

for (let number = 0; number < 199; number++) {
  announce("page.home.viewed", { id: randomUUID(), page: "home" });
}
// Any producer can schedule a message, with a header.
announce("page.offer.viewed", { id: randomUUID(), page: "offer" }, { "twopool-due": Date.now() + 1000 });

await channel.waitForConfirms();
await connection.close();
