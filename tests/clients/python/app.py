"""The same application in each framework. Usage: app.py FRAMEWORK DATABASE_URL RULE_SET [OPTIONS]

OPTIONS are the limiter's, as JSON. The header X-User names the caller, and X-Limit its limit under
the rule set `app`.
"""

import json
import sys
from typing import Any

from serve import serve_asgi, serve_wsgi

framework, url, rule_set, *rest = sys.argv[1:]
options = {"timeout": 20} | json.loads(rest[0] if rest else "{}")


def load() -> Any:
    if framework == "fastapi":
        import fastapi_app

        return fastapi_app.create(url, rule_set, options)
    import django_app

    return django_app.create(url, rule_set, options, asynchronous=framework == "django-asgi")


if framework in ("fastapi", "django-asgi"):
    serve_asgi(load())
else:
    serve_wsgi(load, "gevent" if framework == "django-gevent" else "gthread")
