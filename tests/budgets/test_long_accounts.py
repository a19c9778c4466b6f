"""An account whose oldest charges are no longer kept apart gives the right answer, or none."""

import pytest

from harness import FROZEN, Conn, NewServer, raises
from harness.quotas import Customer, day
from harness.storage import wait_until_saved


def alternate(conn: Conn, calls: int, limit: int, end: str = "COMMIT") -> None:
    """Each call costs 1, and has another limit than the one before."""
    conn.execute(f"""DO $$ BEGIN FOR n IN 1..{calls} LOOP
      PERFORM set_config('synchronous_commit', 'off', true),
              rl_charge('r', jsonb_build_object('id', 7, 'limit', {limit} + mod(n, 2)));
      {end};
    END LOOP; END $$""")


def test_an_old_charge_comes_back_only_if_it_is_known_who_paid(conn: Conn) -> None:
    ann = Customer(conn, 100).define()
    ann.charge(5, "in the plan")
    conn.at(day(31))
    ann.top_up(50)
    ann.charge(150, "on credit")
    alternate(conn, 1010, 5000)
    ann.refund(event="in the plan")
    with raises("54000", "too many changes"):
        ann.refund(event="on credit")
    with raises("54000", "too many changes"):
        ann.refund(1100)
    with raises("54000", "too many changes"):
        ann.charge(200, at=day(30))
    assert (ann.credit(), ann.bills()) == (0, [(1160, 50, 0)])


def test_a_late_event_with_no_credit_is_never_too_far_back(conn: Conn) -> None:
    ann = Customer(conn, 100).define()
    ann.consume(60)
    conn.at(day(32))
    alternate(conn, 120, 5000)
    ann.charge(50, at=day(30))
    assert ann.bills() == [(110, 0, 10), (120, 0, 0)]


def test_a_late_event_spends_credit_that_has_since_expired(conn: Conn) -> None:
    ann = Customer(conn, 100).define()
    ann.consume(100)
    ann.top_up(50, expires_at=day(31))
    conn.at(day(32))
    alternate(conn, 120, 5000)
    ann.charge(40, at=day(30))
    assert ann.bills() == [(140, 40, 0), (120, 0, 0)]


def test_refunds_with_no_id_bring_no_limit_nearer(conn: Conn) -> None:
    ann = Customer(conn, 0).define(period=None, keep=None)
    ann.top_up(5000)
    conn.execute("""DO $$ BEGIN FOR n IN 1..150 LOOP
      PERFORM set_config('synchronous_commit', 'off', true),
              rl_consume('r', '{"id": 7, "limit": 0}', 2), rl_refund('r', '{"id": 7, "limit": 0}');
      COMMIT;
    END LOOP; END $$""")
    ann.refund(140)
    assert ann.credit() == 4990


@pytest.mark.parametrize("calls", [10, 120])
@pytest.mark.parametrize("limit", [5000, 0])
def test_a_late_event_takes_back_what_has_rolled_over(conn: Conn, calls: int, limit: int) -> None:
    ann = Customer(conn, 100).define(rollover=1)
    ann.consume(1)
    conn.at(day(32))
    ann.top_up(500)
    alternate(conn, calls, limit)
    ann.charge(150, at=day(30))
    spent = 0 if limit else calls - 1
    assert (ann.credit(), ann.bills()) == (500 - spent, [(151, 0, 51), (calls, spent, 0)])


def test_a_refund_of_old_charges_survives_a_crash(new_server: NewServer) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    ann = Customer(db.connect(), 5000).define()
    alternate(ann.conn, 150, 5000, end="NULL")
    wait_until_saved(ann.conn)
    ann.consume(1, 6000)
    ann.consume(1, 7000)
    ann.refund(140)
    server.kill()
    server.start()
    assert ann.on(db.connect()).bills() == [(12, 0, 0)]
