/** Serves one description of an application with each framework. */

import { once } from "node:events";
import type { Server } from "node:http";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import type { Request as ExpressRequest, RequestHandler } from "express";
import type { Context } from "hono";
import { type Decision, RateLimiter, type RequestContext } from "pg-rate-limit";

export interface Limit {
  ruleSet: string;
  /** By default the context is the header X-User. */
  context?: (defaults: RequestContext) => object;
  cost?: number;
  skip?: (path: string) => boolean;
  countIf?: (status: number) => boolean;
  /** The JSON of a 429 of the application's own. */
  onDenied?: (decision: Decision) => object;
}

export interface Incoming {
  user?: string;
  password?: string;
  decision?: Decision;
}

interface Answer {
  status?: number;
  body: string | AsyncIterable<string>;
}

export interface App {
  limit?: Limit;
  routes: Record<string, { limit?: Limit; handle: (request: Incoming) => Answer | Promise<Answer> }>;
}

export const HOST = "127.0.0.1";

/** How to read a framework's request and response. */
interface Dialect<Request, Response> {
  header(request: Request, name: string): unknown;
  path(request: Request): string;
  status(response: Response): number;
}

function toOptions<Request, Response>(
  { ruleSet, context, cost, skip, countIf }: Limit,
  of: Dialect<Request, Response>,
) {
  return {
    ruleSet,
    cost,
    context: (request: Request, defaults: RequestContext) =>
      context?.(defaults) ?? { user: of.header(request, "x-user") },
    skip: skip && ((request: Request) => skip(of.path(request))),
    countIf: countIf && ((response: Response) => countIf(of.status(response))),
  };
}

function toIncoming<Request>(request: Request, of: Dialect<Request, never>, decision?: Decision): Incoming {
  return {
    user: of.header(request, "x-user") as string,
    password: of.header(request, "x-password") as string,
    decision,
  };
}

const NODE: Dialect<{ headers: Record<string, unknown>; url: string }, { statusCode: number }> = {
  header: (request, name) => request.headers[name],
  path: (request) => request.url,
  status: (response) => response.statusCode,
};

const WEB: Dialect<Request, Response> = {
  header: (request, name) => request.headers.get(name) ?? undefined,
  path: (request) => new URL(request.url).pathname,
  status: (response) => response.status,
};

function toResponse({ status, body }: Answer): Response {
  if (typeof body === "string") return new Response(body, { status });
  const chunks = body[Symbol.asyncIterator]();
  const pull = async (controller: ReadableStreamDefaultController) => {
    const { done, value } = await chunks.next();
    if (done) controller.close();
    else controller.enqueue(Buffer.from(value));
  };
  return new Response(new ReadableStream({ pull, cancel: async () => void (await chunks.return?.()) }), {
    status,
  });
}

export async function listening(server: Server): Promise<Server> {
  if (!server.listening) await once(server, "listening");
  return server;
}

export async function serveFetch(fetch: (request: Request) => unknown): Promise<Server> {
  const { serve } = await import("@hono/node-server");
  return listening(serve({ fetch, hostname: HOST, port: 0, overrideGlobalObjects: false }) as Server);
}

async function nestjs(
  platform: "express" | "fastify",
  limiter: RateLimiter,
  { limit, routes }: App,
): Promise<Server> {
  const { All, Controller, HttpException, Module, Req, Res, StreamableFile } = await import("@nestjs/common");
  const { NestFactory } = await import("@nestjs/core");
  const { RateLimit, RateLimitFilter, RateLimitGuard } = await import("pg-rate-limit/nestjs");
  const options = (limit: Limit) => ({
    ...toOptions(limit, NODE),
    onDenied: (_request: unknown, _response: unknown, decision: Decision) => {
      if (limit.onDenied) throw new HttpException(limit.onDenied(decision), 429);
    },
  });
  const controllers = Object.entries(routes).map(([path, route]) => {
    @Controller()
    class Route {
      @All(path)
      async handle(
        @Req() request: ExpressRequest,
        @Res({ passthrough: true }) response: { status(code: number): void },
      ) {
        const { status = 200, body } = await route.handle(toIncoming(request, NODE, request.rateLimit));
        response.status(status);
        return typeof body === "string" ? body : new StreamableFile(Readable.from(body));
      }
    }
    if (route.limit) RateLimit(options(route.limit))(Route);
    return Route;
  });

  @Module({ controllers, providers: [{ provide: RateLimiter, useValue: limiter }] })
  class Root {}

  const adapter =
    platform === "express"
      ? new (await import("@nestjs/platform-express")).ExpressAdapter()
      : new (await import("@nestjs/platform-fastify")).FastifyAdapter();
  const app = await NestFactory.create(Root, adapter, { logger: false, abortOnError: false });
  if (limit) app.useGlobalGuards(new RateLimitGuard(limiter, options(limit)));
  app.useGlobalFilters(new RateLimitFilter());
  return app.listen(0, HOST);
}

export const frameworks: Record<string, (limiter: RateLimiter, app: App) => Promise<Server>> = {
  async express(limiter, { limit, routes }) {
    const { default: express } = await import("express");
    const { rateLimit, refusalHandler } = await import("pg-rate-limit/express");
    const middleware = (limit?: Limit) => {
      if (!limit) return [];
      const { onDenied } = limit;
      return rateLimit(limiter, {
        ...toOptions(limit, NODE),
        onDenied: onDenied && ((_, response, decision) => response.json(onDenied(decision))),
      });
    };
    const app = express().set("env", "test");
    if (limit) app.use(middleware(limit));
    for (const [path, route] of Object.entries(routes)) {
      const handle: RequestHandler = async (request, response, next) => {
        try {
          const { status = 200, body } = await route.handle(toIncoming(request, NODE, request.rateLimit));
          if (typeof body === "string") response.status(status).send(body);
          else await pipeline(body, response);
        } catch (error) {
          next(error);
        }
      };
      app.all(path, middleware(route.limit), handle);
    }
    return listening(app.use(refusalHandler).listen(0, HOST));
  },

  async fastify(limiter, { limit, routes }) {
    const { default: fastify } = await import("fastify");
    const { rateLimit, refusalHandler } = await import("pg-rate-limit/fastify");
    const hook = ({ onDenied, ...limit }: Limit) =>
      rateLimit(limiter, {
        ...toOptions(limit, NODE),
        onDenied: onDenied && ((_, reply, decision) => reply.send(onDenied(decision))),
      });
    const app = fastify().setErrorHandler(refusalHandler);
    if (limit) app.addHook("onRequest", hook(limit));
    for (const [path, route] of Object.entries(routes)) {
      app.all(path, { preHandler: route.limit ? [hook(route.limit)] : [] }, async (request, reply) => {
        const { status = 200, body } = await route.handle(toIncoming(request, NODE, request.rateLimit));
        return reply.code(status).send(typeof body === "string" ? body : Readable.from(body));
      });
    }
    await app.listen({ host: HOST, port: 0 });
    return app.server;
  },

  async hono(limiter, { limit, routes }) {
    const { Hono } = await import("hono");
    const { rateLimit } = await import("pg-rate-limit/hono");
    const dialect: Dialect<Context, Response> = {
      header: (c, name) => c.req.header(name),
      path: (c) => c.req.path,
      status: WEB.status,
    };
    const middleware = ({ onDenied, ...limit }: Limit) =>
      rateLimit(limiter, {
        ...toOptions(limit, dialect),
        onDenied: onDenied && ((c, decision) => c.json(onDenied(decision))),
      });
    const app = new Hono();
    if (limit) app.use(middleware(limit));
    for (const [path, route] of Object.entries(routes)) {
      if (route.limit) app.use(path, middleware(route.limit));
      app.all(path, async (c) => toResponse(await route.handle(toIncoming(c, dialect, c.get("rateLimit")))));
    }
    return serveFetch(app.fetch);
  },

  async fetch(limiter, { limit, routes }) {
    const { rateLimit } = await import("pg-rate-limit/fetch");
    type Handler = (request: Request & { rateLimit?: Decision }) => Promise<Response>;
    const limited = (limit: Limit | undefined, handler: Handler): Handler => {
      if (!limit) return handler;
      const { onDenied } = limit;
      const own =
        onDenied && ((_: Request, decision: Decision) => Response.json(onDenied(decision), { status: 429 }));
      return rateLimit(limiter, { ...toOptions(limit, WEB), onDenied: own }, handler);
    };
    const route: Handler = async (request) => {
      const found = routes[WEB.path(request)];
      if (!found) return new Response(null, { status: 404 });
      const handle: Handler = async (request) =>
        toResponse(await found.handle(toIncoming(request, WEB, request.rateLimit)));
      return limited(found.limit, handle)(request);
    };
    return serveFetch(limited(limit, route));
  },

  "nestjs-express": (limiter, app) => nestjs("express", limiter, app),
  "nestjs-fastify": (limiter, app) => nestjs("fastify", limiter, app),
};
