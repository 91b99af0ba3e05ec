// A TCP proxy to the entry port that forwards the first INCR, drops its reply and closes the connection.
//
// This simulates a master that crashes after it applies a write and before it replies.

/** @import { Endpoint } from "./cluster" */

const { once } = require("node:events");
const net = require("node:net");
const { getEntryEndpoint } = require("./cluster");

/**
 * Starts a proxy that runs until the process exits.
 * @returns {Promise<Endpoint>} The proxy's listening endpoint.
 */
async function startLossyProxy() {
  /** @type {net.Socket | undefined} The connection that sent the first INCR. */
  let firstIncrClient;

  const listener = net.createServer((client) => {
    const server = net.connect(getEntryEndpoint());
    client.on("data", (data) => {
      if (data.includes("incr")) {
        firstIncrClient ??= client;
      }
      server.write(data);
    });
    server.on("data", (data) => {
      if (client === firstIncrClient) {
        client.end();
      } else {
        client.write(data);
      }
    });

    // A "close" event follows every "error" event, and closes the other socket.
    client.on("error", () => {});
    server.on("error", () => {});
    client.on("close", () => server.destroy());
    server.on("close", () => client.destroy());
  });

  listener.listen(0, "127.0.0.1");
  listener.unref();
  await once(listener, "listening");
  return { host: "127.0.0.1", port: listener.address().port };
}

module.exports = { startLossyProxy };
