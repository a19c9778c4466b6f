export type { LimiterOptions } from "./client.js";
export type { Amount, Decision, RuleDecision, Settlement, Usage } from "./decision.js";
export { RateLimitError, RateLimitExceeded, RateLimitUnavailable } from "./errors.js";
export type { RequestContext, RequestLimit } from "./http.js";
export { type CallOptions, type ChargeOptions, RateLimiter } from "./limiter.js";
export type { Reservation, ReserveOptions } from "./reservation.js";
export { STORES_SQL } from "./store.js";
