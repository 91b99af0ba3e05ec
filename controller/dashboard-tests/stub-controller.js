// A stub controller on loopback. It serves the real dashboard files, and an admin API whose responses a test controls.

const { once } = require("node:events");
const fs = require("node:fs/promises");
const http = require("node:http");
const path = require("node:path");
const { json: readJson } = require("node:stream/consumers");
const { createEvents, createHealthyStatus } = require("./fixtures");

const DASHBOARD_DIRECTORY = path.join(__dirname, "../dashboard");
const STATIC_PATH_PATTERN = /^\/dashboard\/([\w-]+\.\w+)$/;
const CONTENT_SECURITY_POLICY = "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'";
const CONTENT_TYPES = { ".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml" };

class StubController {
  status = createHealthyStatus();
  events = createEvents();
  /** The accepted tokens as `{ admin, viewer }`, or null to disable authentication. */
  tokens = null;
  /** A `{ statusCode, body }` to return for every API request, or "hang" to never respond. */
  responseOverride = null;
  /** The `{ path, body }` of each authorized POST request. */
  postRequests = [];
  statusRequestCount = 0;
  #server = http.createServer((request, response) => this.#handleRequest(request, response));

  /** Starts a stub on an ephemeral port. `options` overrides the public fields. */
  static async start(options) {
    const stub = Object.assign(new StubController(), options);
    stub.#server.listen(0, "127.0.0.1");
    await once(stub.#server, "listening");
    stub.origin = `http://127.0.0.1:${stub.#server.address().port}`;
    return stub;
  }

  stop() {
    this.#server.close();
    this.#server.closeAllConnections();
  }

  addEvent(message) {
    this.events.push({ time: new Date().toISOString(), message });
  }

  async #handleRequest(request, response) {
    if (!request.url.startsWith("/v1/")) {
      await serveStaticFile(request, response);
      return;
    }

    if (request.url === "/v1/status") this.statusRequestCount += 1;
    if (this.responseOverride === "hang") return;

    const { statusCode, body } = this.responseOverride ?? (await this.#handleApiRequest(request));
    sendResponse(response, statusCode, "application/json", JSON.stringify(body));
  }

  async #handleApiRequest(request) {
    const hasRole = (role) => !this.tokens || request.headers.authorization === `Bearer ${this.tokens[role]}`;
    if (!hasRole("admin") && !hasRole("viewer")) {
      return createErrorResponse(401, "the bearer token is missing or invalid for this cluster");
    }
    if (request.method === "GET") {
      return { statusCode: 200, body: request.url === "/v1/events" ? this.events : this.status };
    }
    if (!hasRole("admin")) {
      return createErrorResponse(403, "the viewer token allows only GET requests: use the admin token");
    }
    if (request.headers["content-type"] !== "application/json") {
      return createErrorResponse(415, "the content type must be application/json");
    }

    const body = await readJson(request);
    this.postRequests.push({ path: request.url, body });
    if (request.url === "/v1/scale") return this.#scaleGroup(body.hosts);
    if (body.operation === "maintenance") return this.#setMaintenance(body.on);
    return this.#setDrained(body.host, body.operation === "drain");
  }

  #scaleGroup(hostCount) {
    if (hostCount < 3) return createErrorResponse(409, `${hostCount} hosts cannot hold 3 replicas`);

    this.status = createHealthyStatus(hostCount);
    this.addEvent(`${this.status.hosts.at(-1).id} is in service`);
    return { statusCode: 200, body: { hosts: hostCount } };
  }

  #setMaintenance(isEnabled) {
    this.status.maintenance = isEnabled;
    this.status.maintenance_by_hand = isEnabled;
    this.addEvent(`maintenance mode ${isEnabled ? "begins" : "ends"}`);
    return { statusCode: 200, body: { message: `maintenance mode is ${isEnabled ? "on" : "off"}` } };
  }

  #setDrained(hostId, isDrained) {
    const host = this.status.hosts.find(({ id }) => id === hostId);
    host.drained = isDrained;
    host.state = isDrained ? "draining" : "live";

    const message = isDrained ? `draining host ${hostId}` : `undrained host ${hostId}`;
    this.addEvent(message);
    return { statusCode: 200, body: { message } };
  }
}

function createErrorResponse(statusCode, error) {
  return { statusCode, body: { error } };
}

async function serveStaticFile(request, response) {
  const fileName = request.url === "/" ? "index.html" : request.url.match(STATIC_PATH_PATTERN)?.[1];
  const contents = fileName && (await fs.readFile(path.join(DASHBOARD_DIRECTORY, fileName)).catch(() => null));
  if (contents) {
    sendResponse(response, 200, CONTENT_TYPES[path.extname(fileName)], contents);
  } else {
    sendResponse(response, 404, "text/plain", "not found");
  }
}

function sendResponse(response, statusCode, contentType, body) {
  response.writeHead(statusCode, {
    "content-type": `${contentType}; charset=utf-8`,
    "content-security-policy": CONTENT_SECURITY_POLICY,
  });
  response.end(body);
}

module.exports = { StubController };
