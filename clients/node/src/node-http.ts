/** What Express and Fastify, and so NestJS, have in common: a response that is written to. */

import type { ServerResponse } from "node:http";
import { finished } from "node:stream";

import type { Decision, Headers } from "./decision.js";
import { mergeHeaders } from "./headers.js";
import { normalizePath, type RequestContext, type Verdict } from "./http.js";

/** The part of either framework's response that is used here. */
export interface Reply {
  getHeader(name: string): unknown;
  header(name: string, value: string): unknown;
  removeHeader(name: string): unknown;
  /** In Fastify. Express's response is Node's own. */
  readonly raw?: unknown;
}

export interface ExpressRequest {
  readonly ip: string | undefined;
  readonly method: string;
  readonly baseUrl: string;
  readonly path: string;
}

interface RouterOptions {
  readonly caseSensitive?: boolean;
}

export interface FastifyRequest {
  readonly ip: string;
  readonly method: string;
  readonly url: string;
  readonly server: { readonly initialConfig: RouterOptions & { readonly routerOptions?: RouterOptions } };
}

/** Express routes without regard to case, so the path is in lower case. */
export function describeExpress({ ip, method, baseUrl, path }: ExpressRequest): RequestContext {
  return { ip, method, path: normalizePath(baseUrl + path).toLowerCase() };
}

export function describeFastify({ ip, method, url, server }: FastifyRequest): RequestContext {
  const { caseSensitive, routerOptions } = server.initialConfig;
  const ignoresCase = caseSensitive === false || routerOptions?.caseSensitive === false;
  return { ip, method, path: ignoresCase ? normalizePath(url).toLowerCase() : normalizePath(url) };
}

/** Leaves the decision on the request and the headers on the response, and watches for its end. */
export function applyVerdict<Response extends Reply>(
  { decision, headers, finish }: Verdict<Response>,
  request: { rateLimit?: Decision },
  response: Response,
): void {
  if (finish) {
    const raw = (response.raw ?? response) as ServerResponse;
    finished(raw, () => void finish(raw.headersSent ? response : undefined));
  }
  if (decision) request.rateLimit = decision;
  addHeaders(response, headers);
}

/** Calls the framework's `next` if the request is admitted, or with the error if checking it fails. */
export function proceedIf(admits: Promise<boolean>, next: (error?: Error) => void): void {
  admits.then(
    (isAdmitted) => isAdmitted && next(),
    // To `next`, no error means to serve the request.
    (error) => next(error || new Error("an option's function threw nothing")),
  );
}

export function addHeaders(response: Reply, headers: Headers): void {
  const earlier = (name: string) => response.getHeader(name);
  for (const [name, value] of mergeHeaders(earlier, (name) => headers[name])) {
    if (value === undefined) response.removeHeader(name);
    else response.header(name, value);
  }
}
