//! Tests of `drystone import` from each kind of source, and of round trips through `drystone export`.

use std::fs;

use drystone_client::{Connection, Response};
use drystone_localstack_tests::process::{self, Signal, run_and_assert_success};
use drystone_localstack_tests::{Cluster, wait_until};
use rust_rocksdb::{DB, Options, SstFileWriter};

use crate::backups::{is_sst_file, list_files};

#[tokio::test]
async fn data_files_and_rocksdb_databases_are_imported_however_they_were_sharded() {
    let cluster = Cluster::start(&["--partitions=5"]).await;
    cluster.call_command("default", "MSET kept 1 7 replaced").await;
    run_and_assert_success(&mut cluster.build_python_command("data_files.py")).await;
    cluster
        .assert_cli_fails("import default job null.parquet --key id", "null.parquet: row 2: column \"id\" is null")
        .await;
    cluster.assert_cli_fails("import default job job --key id", "is repeated").await;
    assert_eq!(cluster.call_command("default", "DBSIZE").await, "2");

    cluster.run_cli("import default job --key id").await;
    let row_7 = r#"{"id":7,"name":"n7","score":0.1,"price":"1.50","day":"2027-01-02","tags":["a",null],"blob":"/wA=","whole":"42","time":"1970-01-01 00:00:01.000001 +00:00","shard":"0"}"#;
    let row_1007 = row_7.replace(":7", ":1007").replace("n7", "n1007").replace("\"0\"", "\"1\"");
    assert_eq!(cluster.call_command("default", "GET 1007").await, row_1007);
    assert_eq!(cluster.call_command("default", "MGET kept 7").await, format!("1 {row_7}"));
    cluster.run_cli("import default job --key name --value id").await;
    assert_eq!(cluster.call_command("default", "GET n2999").await, "2999");

    // In each database, one put and one delete are only in the write-ahead log.
    for shard in 0..2 {
        let database = DB::open_default(cluster.get_path(&format!("shards/{shard}"))).unwrap();
        for number in 0..100 {
            database.put(format!("db-{shard}-{number}"), "flushed").unwrap();
        }
        database.flush().unwrap();
        database.put(format!("db-{shard}-0"), "logged").unwrap();
        database.delete(format!("db-{shard}-1")).unwrap();
    }
    let source_files = list_files(&cluster.get_path("shards"));
    let options = Options::default();
    let mut writer = SstFileWriter::create(&options);
    writer.open(cluster.get_path("loose.sst")).unwrap();
    writer.put("loose", "1").unwrap();
    writer.finish().unwrap();
    cluster.run_cli("import default shards loose.sst").await;
    assert_eq!(cluster.call_command("default", "MGET db-0-0 db-1-1 db-1-2 loose").await, "logged nil flushed 1");

    let flushed_file = source_files.iter().rfind(|path| is_sst_file(path)).unwrap();
    cluster.run_cli(&format!("import default {}", flushed_file.display())).await;
    assert_eq!(cluster.call_command("default", "GET db-1-1").await, "flushed");
    assert_eq!(list_files(&cluster.get_path("shards")), source_files);
    assert_eq!(cluster.call_command("default", "DBSIZE").await, "6201");
    cluster.run_cli("verify").await;
}

#[tokio::test]
async fn a_redis_database_is_imported_completely_and_an_export_round_trips() {
    let cluster = Cluster::start(&["--partitions=3"]).await;
    let port = process::allocate_port().to_string();
    let mut valkey_command = process::build_isolated_command("valkey-server");
    valkey_command.args(["--bind", "127.0.0.1", "--port", &port, "--save", "", "--requirepass", "p@ss"]);
    let _valkey_process = valkey_command.stdout(cluster.open_log("valkey")).spawn().unwrap();
    let connect_to_valkey = async || Connection::open(&format!("127.0.0.1:{port}")).await.ok();
    let mut valkey = wait_until("Valkey accepts connections", connect_to_valkey).await;

    let largest_value = vec![7; 16 << 20];
    let hash_arguments: Vec<String> = (0..60_000).map(|number| format!("field-{}", number / 2)).collect();
    let large_hset_command: Vec<&[u8]> =
        [&b"HSET"[..], b"large"].into_iter().chain(hash_arguments.iter().map(String::as_bytes)).collect();
    let commands: [&[&[u8]]; 9] = [
        &[b"AUTH", b"p@ss"],
        &[b"SELECT", b"2"],
        &[b"SET", b"\xff\0\n", b"\xfe", b"PXAT", b"4000000000123"],
        &[b"SET", b"", b""],
        &[b"SET", b"largest", &largest_value],
        &[b"HSET", b"hash", b"\xff", b"1", b"b", b""],
        &large_hset_command,
        &[b"PEXPIREAT", b"large", b"4000000000456"],
        &[b"RPUSH", b"list", b"1"],
    ];
    for command in commands {
        valkey.call(command).await.unwrap();
    }

    let import_command = format!("import default redis://:p%40ss@127.0.0.1:{port}/2");
    cluster.assert_cli_fails(&import_command, "\"list\" is a list").await;
    cluster.run_cli(&format!("{import_command} --skip-other-types")).await;
    assert_eq!(cluster.call_command("default", "HLEN large").await, "30000");
    assert_eq!(cluster.call_command("default", "PEXPIRETIME large").await, "4000000000456");

    cluster.run_cli("export default --output all.jsonl").await;
    cluster.assert_cli_fails("export default --output all.jsonl", "nothing was changed").await;
    cluster.run_cli("table create copy --partitions 7").await;
    cluster.run_cli("import copy all.jsonl").await;
    let records = cluster.export_table("default").await;
    assert!(records.len() == 5 && cluster.export_table("copy").await == records);
    assert!(records.contains(&r#"{"key_base64":"/wAK","value_base64":"/g==","expires_at":4000000000123}"#.to_owned()));

    // A Drystone cluster is also a valid `redis://` source.
    cluster.run_cli("table create third").await;
    cluster.run_cli(&format!("import third redis://copy:any@{}", cluster.redis_address)).await;
    assert!(cluster.export_table("third").await == records);
}

#[tokio::test]
async fn an_import_larger_than_its_memory_budget_survives_a_host_failure() {
    let cluster = Cluster::start(&["--partitions=4"]).await;
    let rows: String = (0..300_000).map(|number| format!("{{\"id\":{number},\"pad\":\"{number:0100}\"}}\n")).collect();
    fs::write(cluster.get_path("rows.jsonl"), rows).unwrap();
    let host = cluster.get_master("any").await;
    let mut router = cluster.create_router();

    let kill_during_import = async {
        let check_started = async || router.call(&["DBSIZE"]).await.ok().filter(|size| *size != Response::Integer(0));
        wait_until("the import has written a key", check_started).await;
        process::send_signal(host.pid.unwrap(), Signal::KILL);
    };
    tokio::join!(cluster.run_cli("import default rows.jsonl --key id --memory 1MiB"), kill_during_import);

    cluster.wait_until_host_removed_and_settled(&host, 3).await;
    assert_eq!(cluster.call_command("default", "DBSIZE").await, "300000");
    cluster.run_cli("verify").await;
}
