// Tests the dashboard against a stub controller. Tests advance the page's fake clock instead of waiting for a poll.

const assert = require("node:assert/strict");
const { execFile } = require("node:child_process");
const { after, before, describe, it } = require("node:test");
const { setTimeout: sleep } = require("node:timers/promises");
const { promisify } = require("node:util");
const { clickButton, launchBrowser, openMonitoredPage, submitDialog, waitForVisible } = require("./browser");
const { createDegradedStatus, createEvents, createHealthyStatus, createLargeStatus } = require("./fixtures");
const { StubController } = require("./stub-controller");

const MOBILE_PAGE_OPTIONS = { viewport: { width: 360, height: 740 }, hasTouch: true, colorScheme: "dark" };
const MAX_POLL_ATTEMPTS = 2000;
const HTML_PAYLOAD = "<img src=/x><b>&amp;</b>";

let browser;
const pendingRequests = new Set();

/** Opens the dashboard against a new stub, calls `runTest(page, stub)`, and asserts that the page had no errors. */
async function withDashboard(context, { stubOptions, pageOptions }, runTest) {
  const stub = await StubController.start(stubOptions);
  context.after(() => stub.stop());

  const { page, pageErrors } = await openMonitoredPage(browser, stub.origin, pageOptions);
  context.after(() => page.close());
  page.on("request", (request) => pendingRequests.add(request));
  page.on("requestfinished", (request) => pendingRequests.delete(request));
  page.on("requestfailed", (request) => pendingRequests.delete(request));
  await page.clock.install();
  await page.goto(stub.origin);

  await runTest(page, stub);
  assert.deepEqual(pageErrors, []);
}

/** Registers a test that runs under `withDashboard`. */
function testPage(name, options, runTest) {
  it(name, (context) => withDashboard(context, options, runTest));
}

/**
 * Like `waitForVisible`, but advances the page's clock to trigger polls. Unless `expectTimeout` is set, the clock is
 * not advanced while a request is pending, so that a slow response does not time out.
 */
async function pollUntilVisible(page, selector, expectedText, { expectTimeout = false } = {}) {
  const locator = page.locator(selector, { hasText: expectedText }).first();
  for (let attempt = 0; !(await locator.isVisible()); attempt += 1) {
    assert(attempt < MAX_POLL_ATTEMPTS, `${selector} did not show ${expectedText} after ${attempt} attempts`);
    const hasPendingRequest = [...pendingRequests].some((request) => request.frame() === page.mainFrame());
    if (expectTimeout || !hasPendingRequest) await page.clock.fastForward(1000);
    await sleep(30);
  }
}

function countElements(page, selector) {
  return page.locator(selector).count();
}

function getFocusedHostId(page) {
  return page.evaluate(() => document.activeElement.dataset.argument);
}

function hasHorizontalOverflow(page) {
  return page.evaluate(() => document.documentElement.scrollWidth > innerWidth);
}

function getBrowserStorage(page) {
  return page.evaluate(() => ({
    sessionValues: Object.values(sessionStorage),
    localItemCount: localStorage.length,
    cookies: document.cookie,
  }));
}

async function signIn(page, token) {
  await page.getByLabel("Token").fill(token);
  await page.keyboard.press("Enter");
}

/** Returns a copy of `fixture` with `HTML_PAYLOAD` inserted into its ids, names, URLs and messages. */
function injectHtml(fixture) {
  const insertionPoints = /i-0|us-east|default|store-prod|drystone |s3:|Action required/g;
  return JSON.parse(JSON.stringify(fixture).replace(insertionPoints, `${HTML_PAYLOAD}$&`));
}

/**
 * Asserts that an action sends nothing when its dialog is dismissed with Cancel or Escape, and only `expectedRequest`
 * when it is submitted. Returns the result text.
 */
async function verifyAction(page, stub, { label, expectedEffect, expectedRequest, fillForm }) {
  async function openDialog() {
    await clickButton(page, `${label}…`);
    await fillForm?.();
    await waitForVisible(page, "#confirm-effect", expectedEffect);
  }

  await openDialog();
  await clickButton(page, "Cancel");
  await openDialog();
  await page.keyboard.press("Escape");
  await openDialog();
  assert.deepEqual(stub.postRequests, []);

  const { text } = await submitDialog(page, label);
  assert.deepEqual(stub.postRequests, [expectedRequest]);
  stub.postRequests = [];
  return text;
}

describe("the dashboard", { concurrency: 2 }, () => {
  before(async () => {
    browser = await launchBrowser();
  });
  after(() => browser.close());

  testPage("renders a healthy cluster and an empty cluster", {}, async (page, stub) => {
    await waitForVisible(page, ".summary-banner.ok", "No problems.");
    assert.equal(await countElements(page, ".zones > section .host-card.ok"), 3);
    assert.equal(await countElements(page, ".host-card .master"), 16);
    assert.equal(await countElements(page, ".host-card .follower"), 32);
    await waitForVisible(page, "#metrics", /16 of 16.*3 of 3.*25\.5K.*5,910.*4 ms.*12 s/);
    await waitForVisible(page, "#timeline", /default\/19.*default\/18/);
    assert.equal(await countElements(page, "[data-action=sign-out]"), 0);

    stub.status = { ...createHealthyStatus(), cluster: "", group: null, hosts: [], tables: [], backups: null };
    await pollUntilVisible(page, "#hosts", "No host has registered.");
    assert.equal(await countElements(page, "[data-action=scale]"), 0);
  });

  const mobileOptions = { stubOptions: { status: createDegradedStatus() }, pageOptions: MOBILE_PAGE_OPTIONS };
  testPage("renders a degraded cluster in a mobile viewport", mobileOptions, async (page) => {
    await waitForVisible(page, ".summary-banner.critical", "Action required.");
    await waitForVisible(page, ".problem-list .critical", /Critical.*default\/1.*promotes no.*Start a listed host/);
    await waitForVisible(page, ".problem-list code", "drystone recover");
    await waitForVisible(page, ".problem-list .working", "No action required.");
    await waitForVisible(page, ".host-card.critical .master.critical", "1✕");
    await waitForVisible(page, ".host-card.warning", "see problems");
    await waitForVisible(page, ".host-card.working", "16 building");
    await waitForVisible(page, "#group", /Desired3In service2Open hooks2.*launch hook/);
    await waitForVisible(page, "#moves", /2 restoring · 1 catching up · 13 waiting.*1\.0 GiB of 2\.6 GiB/);
    assert.equal(await hasHorizontalOverflow(page), false);
  });

  const largeClusterOptions = { stubOptions: { status: createLargeStatus(), events: createEvents(1000) } };
  testPage("renders 1,000 hosts as navigable, filterable tiles", largeClusterOptions, async (page, { status }) => {
    await waitForVisible(page, ".flagged-hosts .host-card:first-child", "silent");
    assert.equal(await countElements(page, ".tile-grid .tile"), 1000);
    assert((await countElements(page, "*")) < 2500);

    await page.locator(".tile-grid .tile").first().focus();
    await page.keyboard.press("ArrowDown");
    const hostId = await getFocusedHostId(page);
    assert.notEqual(hostId, status.hosts[0].id);
    await page.keyboard.press("Enter");
    await waitForVisible(page, "#host-dialog h2", hostId);
    await page.keyboard.press("Escape");
    assert.equal(await getFocusedHostId(page), hostId);

    await page.locator("#host-filter").fill("default/500");
    await waitForVisible(page, "#hosts", "Showing 3 of 1,000 hosts.");
    await waitForVisible(page, ".host-card", status.hosts[500].id);
  });

  const injectedOptions = { stubOptions: injectHtml({ status: createDegradedStatus(), events: createEvents() }) };
  testPage("renders HTML in API responses as text", injectedOptions, async (page, stub) => {
    await page.locator(".host-card .link").first().click();
    await clickButton(page, "Drain…");
    const selectors = [
      "#summary h2",
      "#summary code",
      "#metrics",
      ".zones h3",
      ".host-card",
      "#moves",
      "#tables",
      "#group",
      "#timeline",
      "#host-dialog",
      "#confirm-dialog",
    ];
    for (const selector of selectors) await waitForVisible(page, selector, HTML_PAYLOAD);
    const drainResult = await submitDialog(page, "Drain");
    assert(drainResult.text.includes(HTML_PAYLOAD));

    stub.responseOverride = { statusCode: 503, body: { error: HTML_PAYLOAD } };
    await pollUntilVisible(page, "#stale-banner", HTML_PAYLOAD);
    assert.equal(await countElements(page, "b, img:not(h1 img)"), 0);
  });

  const tokenOptions = { stubOptions: { tokens: { admin: "admin-token", viewer: "viewer-token" } } };
  testPage("prompts for a token, and stores it only in sessionStorage", tokenOptions, async (page, stub) => {
    await signIn(page, "invalid-token");
    await waitForVisible(page, "#sign-in-error", "the bearer token is missing or invalid");

    await signIn(page, " viewer-token ");
    await clickButton(page, "Enter maintenance…");
    const emptyStorage = { sessionValues: [], localItemCount: 0, cookies: "" };
    assert.deepEqual(await getBrowserStorage(page), { ...emptyStorage, sessionValues: ["viewer-token"] });
    assert.deepEqual(await submitDialog(page, "Enter maintenance"), {
      ok: false,
      text: "Rejected: the viewer token allows only GET requests: use the admin token",
    });

    await clickButton(page, "Sign out");
    await waitForVisible(page, "#sign-in");
    assert.deepEqual(await getBrowserStorage(page), emptyStorage);
    assert.equal(await countElements(page, ".host-card"), 0);

    await signIn(page, "admin-token");
    await clickButton(page, "Enter maintenance…");
    const adminResult = await submitDialog(page, "Enter maintenance");
    assert(adminResult.ok);

    stub.tokens = { admin: "rotated-admin-token", viewer: "rotated-viewer-token" };
    await pollUntilVisible(page, "#sign-in-error", "The token was rejected");
    assert(await page.locator("main").isHidden());
  });

  const noLeaderResponse = { statusCode: 503, body: { error: "no controller is leading" } };
  const noLeaderOptions = { stubOptions: { responseOverride: noLeaderResponse } };
  testPage("shows the stale banner while refreshes fail", noLeaderOptions, async (page, stub) => {
    await waitForVisible(page, "#stale-banner", /Controller unavailable.*no controller is leading/);
    stub.responseOverride = null;
    await pollUntilVisible(page, ".summary-banner.ok");
    assert.equal(await page.locator("#stale-banner").textContent(), "");

    stub.responseOverride = { statusCode: 200, body: { problems: ["incompatible schema"] } };
    await pollUntilVisible(page, "#stale-banner", /This page is stale.*cannot parse the response/);
    await waitForVisible(page, ".summary-banner.unknown", "Last known: No problems.");
    assert.equal(await countElements(page, ".host-card"), 3);

    stub.responseOverride = "hang";
    await pollUntilVisible(page, "#stale-banner", "timed out after 10 s", { expectTimeout: true });

    stub.stop();
    await pollUntilVisible(page, "#stale-banner", "Failed to fetch");
  });

  testPage("has at most one request in flight", { stubOptions: { responseOverride: "hang" } }, async (page, stub) => {
    await page.evaluate(() => {
      const originalFetch = fetch;
      let inFlightCount = 0;
      globalThis.maxInFlightCount = 0;
      globalThis.fetch = (...fetchArguments) => {
        inFlightCount += 1;
        globalThis.maxInFlightCount = Math.max(globalThis.maxInFlightCount, inFlightCount);
        return originalFetch(...fetchArguments).finally(() => {
          inFlightCount -= 1;
        });
      };
    });

    const targetRequestCount = stub.statusRequestCount + 2;
    while (stub.statusRequestCount < targetRequestCount) {
      await page.evaluate(() => document.dispatchEvent(new Event("visibilitychange")));
      await page.clock.fastForward(4000);
      await sleep(20);
    }
    assert.equal(await page.evaluate(() => globalThis.maxInFlightCount), 1);
  });

  testPage("sends an action only after confirmation", {}, async (page, stub) => {
    function verifyOperation(label, expectedEffect, body) {
      return verifyAction(page, stub, { label, expectedEffect, expectedRequest: { path: "/v1/operations", body } });
    }

    function verifyScaling(hostCount, expectedEffect) {
      return verifyAction(page, stub, {
        label: "Scale",
        expectedEffect,
        expectedRequest: { path: "/v1/scale", body: { hosts: hostCount } },
        fillForm: () => page.getByLabel("Desired hosts").fill(String(hostCount)),
      });
    }

    const resultText = await verifyOperation("Enter maintenance", "Failover", { operation: "maintenance", on: true });
    assert.equal(resultText, "maintenance mode is on");
    await verifyOperation("End maintenance", "Deferred work resumes", { operation: "maintenance", on: false });

    const hostId = stub.status.hosts[0].id;
    await clickButton(page, hostId);
    await verifyOperation("Drain", "move to other hosts", { operation: "drain", host: hostId });
    await verifyOperation("Undrain", "again", { operation: "undrain", host: hostId });
    await page.keyboard.press("Escape");

    assert.equal(await verifyScaling(2, "off 1 host"), "Rejected: 2 hosts cannot hold 3 replicas");
    assert.equal(await verifyScaling(5, "launches 2 hosts"), "The desired size is now 5 hosts.");
  });

  const nineHostOptions = { stubOptions: { status: createHealthyStatus(9, 64) } };
  testPage("preserves focus, scrolling, selection and input across refreshes", nineHostOptions, async (page, stub) => {
    function refreshWithChanges(message) {
      stub.status.summary = message;
      stub.status.hosts.reverse();
      stub.addEvent(message);
      return pollUntilVisible(page, "#timeline", message);
    }

    const hostId = stub.status.hosts[6].id;
    await page.locator(".host-card .link", { hasText: hostId }).focus();
    await page.evaluate(() => scrollTo(0, 40));
    await refreshWithChanges("First.");
    assert.equal(await getFocusedHostId(page), hostId);
    assert.equal(await page.evaluate(() => scrollY), 40);

    await page.locator("#timeline p", { hasText: "default/18" }).selectText();
    await refreshWithChanges("Second.");
    assert.match(await page.evaluate(() => getSelection().toString()), /default\/18/);

    await clickButton(page, "Scale…");
    await page.getByLabel("Desired hosts").fill("1");
    await refreshWithChanges("Third.");
    await page.keyboard.type("2");
    await waitForVisible(page, "#confirm-effect", "from 9 to 12");
  });

  it("passes live.js against the stub", async (context) => {
    const stub = await StubController.start();
    context.after(() => stub.stop());

    const env = { ...process.env, ADMIN: stub.origin };
    await promisify(execFile)(process.execPath, [require.resolve("./live")], { env });
    assert.equal(stub.postRequests.length, 5);
  });
});
