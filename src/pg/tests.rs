//! Tests of the wrappers that need a backend but no commit.

#[pgrx::pg_schema]
#[allow(clippy::module_inception, reason = "pgrx looks for tests in a schema of this name")]
mod tests {
    use pgrx::pg_test;
    use rate_limit_core::host::{Context, Found, Host, Step};
    use rate_limit_core::time::{DAY, HOUR, NEVER};

    use rate_limit_core::{Amount, ErrorKind};

    use crate::pg::json_encoder::{Encoder, Field};
    use crate::pg::varlena::payload;
    use crate::pg::{JsonbBuf, Postgres};

    fn bytes(jsonb: &JsonbBuf) -> &[u8] {
        // SAFETY: this is a varlena that is not toasted.
        unsafe { payload(jsonb.0.datum()) }
    }

    #[pg_test]
    fn the_writer_builds_what_the_parser_would() {
        let list = |list: Encoder<'_>| {
            list.array(1, |item, _| item.object(&[("flag", Field::Bool(true))]))
        };
        let built = JsonbBuf::object(&[
            ("text", Field::Text(Some("é\""))),
            ("fraction", Field::Number(Some(Amount(1_250_000)))),
            ("time", Field::Time(Some(DAY + 500_000))),
            ("absent", Field::Absent),
            ("never", Field::Time(Some(NEVER))),
            ("list", Field::Nested(&list)),
        ]);
        let expected = r#"{"text": "é\"", "fraction": 1.25, "never": null, "list": [{"flag": true}],
                           "time": "1970-01-02T00:00:00.5+00:00"}"#;
        assert_eq!(bytes(&built), bytes(&JsonbBuf::parse(expected).unwrap()));
    }

    #[pg_test]
    fn the_writer_embeds_every_kind_of_value_in_a_large_object() {
        let values = [
            "null",
            "true",
            "false",
            "\"\"",
            "\"abc\"",
            "-1.50",
            "[]",
            "[1, \"a\", {}]",
            "{\"a\": 1}",
        ];
        let members: Vec<_> = (0..100)
            .rev()
            .map(|n: usize| ("k".repeat(n % 3) + &n.to_string(), values[n % values.len()]))
            .collect();
        let each: Vec<_> = members.iter().map(|(_, text)| JsonbBuf::parse(text).unwrap()).collect();
        let names = members.iter().map(|(name, _)| name.as_str());
        let fields: Vec<_> = names.zip(each.iter().map(|it| Field::Jsonb(it.get()))).collect();
        let built = JsonbBuf::object(&fields);
        let text: Vec<_> =
            members.iter().map(|(name, value)| format!("\"{name}\": {value}")).collect();
        let parsed = JsonbBuf::parse(&format!("{{{}}}", text.join(", "))).unwrap();
        assert_eq!(bytes(&built), bytes(&parsed));
        assert_eq!(bytes(&parsed.get().filter(|name| !name.is_empty())), bytes(&parsed));
    }

    #[pg_test]
    fn numbers_and_times_are_written_as_postgres_writes_them() {
        let sizes = (0..38).map(|exponent| 10i128.pow(exponent));
        let amounts = sizes.flat_map(|size| [size - 1, size, size + 1, size + size / 8, -size]);
        for amount in amounts.chain([i128::MAX]).map(Amount) {
            let built = JsonbBuf::object(&[("n", Field::Number(Some(amount)))]);
            let parsed = JsonbBuf::parse(&format!("{{\"n\": {amount}}}")).unwrap();
            assert_eq!(bytes(&built), bytes(&parsed), "{amount}");
        }
        for time in [
            "1970-01-01T00:00:00",
            "2040-02-29T23:59:59.00001",
            "2026-12-31T10:20:30.123456",
            "9999-12-31T09:00:10.1",
        ] {
            let time = format!("{time}+00:00");
            let built =
                JsonbBuf::object(&[("t", Field::Time(Postgres::timestamp(&time, true).ok()))]);
            assert_eq!(built.get().to_text(), format!("{{\"t\": \"{time}\"}}"));
        }
    }

    #[pg_test]
    fn paths_tell_nothing_from_several() {
        let context = JsonbBuf::parse(r#"{"a": {"b": 7.50}, "list": [1, 2]}"#).unwrap();
        let context = context.get();
        let query = |text: &str| context.query(&Postgres::path(text).unwrap().0).unwrap();
        assert_eq!(query("$.a.b * 2"), Found::Number("15.00".into()));
        assert_eq!(query("$.missing"), Found::Nothing);
        assert_eq!(query("$.list[*]"), Found::Several);
        assert_eq!(
            context.at(&[Step::Name("list".into()), Step::Name("0".into())]),
            Found::Nothing
        );
        assert!(Postgres::path("$.a ==").is_err());
    }

    #[pg_test]
    fn numbers_are_read_as_postgres_prints_them() {
        let read = |number: &str| {
            let context = JsonbBuf::parse(&format!("{{\"n\": {number}}}")).unwrap();
            match context.get().member("n").unwrap().found() {
                Found::Integer(integer) => Ok(integer),
                Found::Number(text) => Err(text.into_owned()),
                other => panic!("{number} is read as {other:?}"),
            }
        };
        let powers = (0..19).map(|exponent| 10i64.pow(exponent));
        for integer in powers.flat_map(|power| [power - 1, power, power + 1]).chain([i64::MAX]) {
            assert_eq!(read(&integer.to_string()), Ok(integer));
            assert_eq!(read(&format!("-{integer}")), Ok(-integer));
        }
        assert_eq!(read("12e3"), Ok(12_000));
        let long = format!("1{}", "0".repeat(300));
        for text in ["7.0", "0.00", "0.5", "-0.00001", "9223372036854775808", &long[..250], &long] {
            assert_eq!(read(text), Err(text.to_owned()));
        }
    }

    #[pg_test]
    fn a_number_is_read_up_to_its_thousandth_digit() {
        let is_read = |number: &str| match JsonbBuf::parse(number).unwrap().get().found() {
            Found::Unreadable(error) if error.kind == ErrorKind::PastLimit => false,
            Found::Number(_) => true,
            other => panic!("{number} is read as {other:?}"),
        };
        let mixed = |decimals| format!("{}.{}", "9".repeat(501), "0".repeat(decimals));
        assert!(["9e999", "-1e999", "1e-1000", &mixed(499)].into_iter().all(is_read));
        assert!(!["1e1000", "-1e130000", "1e-1001", &mixed(500)].into_iter().any(is_read));
    }

    #[pg_test]
    fn wall_clocks_follow_the_zone() {
        let zone = Postgres::zone("Europe/Berlin").unwrap();
        let summer = Postgres::timestamp("2030-07-01T00:00:00Z", true).unwrap();
        assert_eq!(Postgres::wall_clock(zone, summer), summer + 2 * HOUR);
        assert_eq!(Postgres::instant(zone, summer), summer - 2 * HOUR);
        assert_eq!(Postgres::add_months(30 * DAY, 1), (31 + 27) * DAY);
    }
}
