"""The tests of rl_guard, through the relay."""

from harness.hosted import borrow_tests
from web import test_guard

LEFT_OUT = {"test_calling_the_guard_outside_a_trigger_is_an_error": "PL/pgSQL has its own code"}
globals().update(borrow_tests(test_guard, but=LEFT_OUT), posts=test_guard.posts)
