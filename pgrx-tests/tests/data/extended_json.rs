use pgrx_tests::{Cluster, Session, assert_sqlstate};

const CONVERTED: &[(&str, &str)] = &[
    (r#"{"$oid": "507f1f77bcf86cd799439011"}"#, r#""507f1f77bcf86cd799439011""#),
    (r#"{"$numberInt": "-7"}"#, "-7"),
    (r#"{"$numberLong": "9223372036854775807"}"#, "9223372036854775807"),
    (r#"{"$numberDouble": "1.2345678921232E+18"}"#, "1234567892123200000"),
    (
        r#"{"$numberDecimal": "0.1000000000000000000000000000000010"}"#,
        "0.1000000000000000000000000000000010",
    ),
    (r#"{"$numberDecimal": "1E-6176"}"#, "1e-6176"),
    (r#"{"$date": "2012-12-24T12:15:30Z"}"#, r#""2012-12-24T12:15:30.000Z""#),
    (r#"{"$date": "2012-12-24 13:15:30.5+0100"}"#, r#""2012-12-24T12:15:30.500Z""#),
    (r#"{"$date": "1960-01-01T00:00:00.123456789Z"}"#, r#""1960-01-01T00:00:00.123456789Z""#),
    (r#"{"$date": {"$numberLong": "1356351330501"}}"#, r#""2012-12-24T12:15:30.501Z""#),
    (r#"{"$date": {"$numberLong": "-1"}}"#, r#""1969-12-31T23:59:59.999Z""#),
    (r#"{"$date": {"$numberLong": "-62135596800000"}}"#, r#""0001-01-01T00:00:00.000Z""#),
    (r#"{"$date": {"$numberLong": "253402300799999"}}"#, r#""9999-12-31T23:59:59.999Z""#),
    (r#"{"$date": 86400000}"#, r#""1970-01-02T00:00:00.000Z""#),
    (r#"{"$ref": "a", "$id": {"$numberInt": "1"}}"#, r#"{"$ref": "a", "$id": 1}"#),
];

const KEPT: &[&str] = &[
    r#"{"$numberDouble": "NaN"}"#,
    r#"{"$numberDecimal": "-Infinity"}"#,
    r#"{"$binary": {"base64": "//8=", "subType": "00"}}"#,
    r#"{"$timestamp": {"t": 1, "i": 2}}"#,
    r#"{"$date": {"$numberLong": "253402300800000"}}"#,
    r#"{"$date": {"$numberLong": "-9223372036854775808"}}"#,
    r#"{"$date": "yesterday"}"#,
    r#"{"$date": {}}"#,
    r#"{"$date": 1, "another": 2}"#,
    r#"{"$oid": "short"}"#,
    r#"{"$numberInt": "1.5"}"#,
    r#"{"$numberInt": 1}"#,
    r#"{"$numberLong": "1", "a": 2}"#,
    r#""{\"$numberInt\": \"1\"} {\"$date\": 1}""#,
    r#"{"a{": "$date", "{\"$numberInt": "1"}"#,
    "12345678901234567890.10",
    "null",
];

#[track_caller]
fn assert_converts(session: &mut Session, given: &str, expected: &str) {
    let sql = "SELECT ring.from_extended_json($1::text::jsonb)::text, $2::text::jsonb::text";
    let row = session.query_one(sql, &[&given, &expected]).unwrap();
    assert_eq!(row.get::<_, &str>(0), row.get::<_, &str>(1));
}

#[test]
fn wrappers_become_plain_json_or_stay_whole() {
    let cluster = Cluster::start(1);
    let mut a = cluster.session("a");
    a.run("SET TimeZone = 'Asia/Kathmandu'; SET DateStyle = 'German, DMY'");
    a.run("SET standard_conforming_strings = off");

    let cases = CONVERTED.iter().copied().chain(KEPT.iter().map(|&kept| (kept, kept)));
    let nest = |value| format!("{}{value}{}", r#"{"a": ["#.repeat(249), "]}".repeat(249));
    for (given, expected) in cases.clone() {
        assert_converts(&mut a, given, expected);
        assert_converts(&mut a, &nest(given), &nest(expected));
    }

    let (given, expected): (Vec<_>, Vec<_>) = cases.unzip();
    assert_converts(
        &mut a,
        &format!("[{}]", given.join(",")),
        &format!("[{}]", expected.join(",")),
    );

    let impossible = r#"SELECT ring.from_extended_json('{"$date": "2021-02-30T00:00:00Z"}')"#;
    let error = assert_sqlstate(a.batch_execute(impossible), "22008");
    assert!(error.message().contains("2021-02-30"), "{error}");
}
