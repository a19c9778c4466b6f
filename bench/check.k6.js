// Steady load, then a burst, on the console's /check. docs/console.md says how to run it.

/* global __ENV */

import { check } from "k6";
import http from "k6/http";
import { Counter } from "k6/metrics";

const URL = __ENV.URL ?? "http://127.0.0.1:8429/check/load";
/** The rule under test allows LIMIT calls in any WINDOW seconds. */
const LIMIT = Number(__ENV.LIMIT ?? 1000);
const WINDOW = Number(__ENV.WINDOW ?? 20);
const BURST = 5 * LIMIT;

const allowed = new Counter("allowed");
const denied = new Counter("denied");

http.setResponseCallback(http.expectedStatuses(200, 429));

export const options = {
  summaryTrendStats: ["med", "p(99)", "max"],
  scenarios: {
    // Four fifths of the limit, for a window and a half: nothing may be denied.
    steady: {
      executor: "constant-arrival-rate",
      rate: Math.floor(0.8 * LIMIT),
      timeUnit: `${WINDOW}s`,
      duration: `${1.5 * WINDOW}s`,
      preAllocatedVUs: 20,
    },
    // Once the window has emptied, and within one window: exactly the limit may pass.
    burst: {
      executor: "shared-iterations",
      startTime: `${2.5 * WINDOW + 1}s`,
      maxDuration: `${WINDOW}s`,
      iterations: BURST,
      vus: 100,
    },
  },
  thresholds: {
    checks: ["rate==1"],
    "denied{scenario:steady}": ["count==0"],
    "allowed{scenario:burst}": [`count==${LIMIT}`],
    "denied{scenario:burst}": [`count==${BURST - LIMIT}`],
    // k6 reports a scenario's latency only if it has a threshold.
    "http_req_duration{scenario:steady}": ["p(99)<1000"],
    "http_req_duration{scenario:burst}": ["p(99)<1000"],
  },
};

export default function () {
  const { status, headers } = http.get(URL, { headers: { "X-Console-Token": __ENV.TOKEN ?? "" } });
  allowed.add(status === 200);
  denied.add(status === 429);
  check(status, {
    "is 200, or 429 with Retry-After": () =>
      status === 200 || (status === 429 && "Retry-After" in headers),
  });
}
