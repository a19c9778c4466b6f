import {
  type ArgumentsHost,
  type CanActivate,
  Catch,
  type ExceptionFilter,
  type ExecutionContext,
  HttpException,
  Inject,
  mixin,
  UseGuards,
} from "@nestjs/common";

import type { Decision } from "./decision.js";
import { Refusal } from "./errors.js";
import { checkLimit, checkRequest, type RequestLimit } from "./http.js";
import { RateLimiter } from "./limiter.js";
import * as http from "./node-http.js";

/** Throws the exception to answer with. The rate-limit headers are set. */
type OnDenied<Request, Response> = (request: Request, response: Response, decision: Decision) => unknown;

type Limit<Request, Response> = RequestLimit<Request, Response, OnDenied<Request, Response>>;

/** The HTTP request that a handler serves, on either platform. */
interface Exchange {
  readonly request: (http.ExpressRequest | http.FastifyRequest) & { rateLimit?: Decision };
  readonly response: http.Reply;
}

/** A gateway, a microservice and a GraphQL subscription have none. */
function findExchange(host: ArgumentsHost): Exchange | undefined {
  if (host.getType() === "http") return { request: host.getArgByIndex(0), response: host.getArgByIndex(1) };
  if (host.getType<string>() !== "graphql") return undefined;
  const { req, reply } = host.getArgByIndex(2) ?? {};
  // Apollo's context on Express, and Mercurius's.
  if (req?.res) return { request: req, response: req.res };
  return reply?.request && { request: reply.request, response: reply };
}

/** A guard to give to `useGlobalGuards`. It passes over handlers that serve no HTTP request. */
export class RateLimitGuard<Request, Response = { statusCode: number }> implements CanActivate {
  /** A GraphQL request runs the guard for each of its fields, and counts once. */
  private readonly checks = new WeakMap<object, Promise<boolean>>();

  constructor(
    private readonly limiter: RateLimiter,
    private readonly limit: Limit<Request, Response>,
  ) {
    checkLimit(limit);
  }

  async canActivate(context: ExecutionContext): Promise<boolean> {
    const exchange = findExchange(context);
    if (!exchange) return true;
    const check = this.checks.get(exchange.request) ?? admit(this.limiter, this.limit, exchange);
    this.checks.set(exchange.request, check);
    return check;
  }
}

/** Limits each call of a controller's routes, of one route or of a resolver. The module must provide `RateLimiter`. */
export function RateLimit<Request, Response = { statusCode: number }>(
  limit: Limit<Request, Response>,
): MethodDecorator & ClassDecorator {
  checkLimit(limit);
  class Guard implements CanActivate {
    constructor(private readonly limiter: RateLimiter) {}

    canActivate(context: ExecutionContext): Promise<boolean> {
      const exchange = findExchange(context);
      if (!exchange)
        throw new TypeError(
          `@RateLimit needs an HTTP request, and this ${context.getType()} handler has none`,
        );
      return admit(this.limiter, limit, exchange);
    }
  }
  Inject(RateLimiter)(Guard, undefined, 0);
  return UseGuards(mixin(Guard));
}

/** Throws a refusal as NestJS's own exception. */
async function admit<Request, Response>(
  limiter: RateLimiter,
  limit: Limit<Request, Response>,
  exchange: Exchange,
): Promise<true> {
  const request = exchange.request as Exchange["request"] & Request;
  const response = exchange.response as Exchange["response"] & Response;
  const defaults =
    "baseUrl" in exchange.request
      ? http.describeExpress(exchange.request)
      : http.describeFastify(exchange.request);
  const verdict = await checkRequest(limiter, limit, request, defaults);
  http.applyVerdict(verdict, request, response);
  const { decision, refusal } = verdict;
  if (!refusal) return true;
  if (decision) await limit.onDenied?.(request, response, decision);
  throw new HttpException(refusal.body, refusal.statusCode, { cause: refusal });
}

/** Answers a refusal that a handler's own `enforce` or `reserve` throws. For `useGlobalFilters`. */
export class RateLimitFilter implements ExceptionFilter<Refusal> {
  catch(refusal: Refusal, host: ArgumentsHost): Refusal | undefined {
    // GraphQL reports an error that a filter returns as that of the field.
    if (host.getType() !== "http") return refusal;
    const response = host
      .switchToHttp()
      .getResponse<http.Reply & { status(code: number): { send(body: object): unknown } }>();
    http.addHeaders(response, refusal.headers);
    response.status(refusal.statusCode).send(refusal.body);
  }
}
Catch(Refusal)(RateLimitFilter);
