//! What earlier builds stored, and what the next will send.

use bytes::{BufMut, BytesMut};
use drystone_localstack_tests::process::{self, succeeds};
use drystone_localstack_tests::{Cluster, eventually, source};
use drystone_protocol::control::{FromAgent, Register, ToAgent};
use drystone_protocol::peer::{Hello, Ping, Pong};
use drystone_protocol::topology::HostInfo;
use drystone_protocol::{WIRE_VERSION, frame};
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

/// Each was made by `scripts/make-fixture`, and is never made again.
#[tokio::test]
async fn all_that_each_earlier_format_stored_opens_whole() {
    let archives: Vec<_> = source("fixtures").read_dir().unwrap().collect();
    assert!(!archives.is_empty());
    for archive in archives {
        let mut cluster = Cluster::new(&[]);
        succeeds(process::command("tar").arg("-xf").arg(archive.unwrap().path()).current_dir(cluster.path(""))).await;
        (cluster.keys, cluster.admin_url) = (Some(cluster.path("keys")), cluster.admin_url.replace("http:", "https:"));
        cluster.resume().await;
        let lines = |name: &str| {
            let mut lines: Vec<String> =
                std::fs::read_to_string(cluster.path(name)).unwrap().lines().map(str::to_owned).collect();
            lines.sort();
            lines
        };

        let status = cluster.settle(3).await;
        assert!(status.hosts.iter().all(|host| host.restored_bytes == 0
            && !cluster.dir_of(host).join("damaged").read_dir().is_ok_and(|mut it| it.next().is_some())));
        assert_eq!(cluster.contents("default").await, lines("latest.jsonl"));
        assert_eq!([cluster.login("default").password], *lines("password"));
        assert_eq!(cluster.run("config get moves-per-host").await.trim(), "3");
        assert_eq!(status.tables[0].options["compression"], "zstd");
        assert_eq!(cluster.ask("pages", "SET k v").await, "OK");
        assert_eq!(cluster.ask("scores", "MGET ada bob").await, "2 7");
        cluster.run("batch rollback scores").await;
        assert_eq!(cluster.ask("scores", "GET ada").await, "1");

        cluster.run("batch load again scores-2").await;
        assert_eq!(cluster.contents("again").await.len(), 2);
        cluster.run("backup restore --from bucket --table default --as restored").await;
        assert_eq!(cluster.contents("restored").await, lines("backed-up.jsonl"));
        cluster.run("table create imported --partitions 1").await;
        cluster.run("import imported latest.jsonl").await;
        assert_eq!(cluster.contents("imported").await, lines("latest.jsonl"));
        cluster.kill(&status.hosts[0]).await;
        cluster.run("verify").await;
    }
}

/// With a field that this build has never heard of.
async fn send_from_the_future(stream: &mut TcpStream, message: &impl Message) {
    let (mut body, mut out) = (message.encode_to_vec(), BytesMut::new());
    prost::encoding::string::encode(999, &"unheard of".to_owned(), &mut body);
    out.put_u32(body.len() as u32);
    out.put_slice(&body);
    stream.write_all(&out).await.ok();
}

#[tokio::test]
async fn the_next_wire_version_is_let_in_and_the_one_after_is_told_why_not() {
    let cluster = Cluster::start(&["--partitions=1"]).await;
    let flags =
        std::fs::read_to_string(format!("/proc/{}/cmdline", cluster.status().await.hosts[0].pid.unwrap())).unwrap();
    let controller = flags.split('\0').find_map(|flag| flag.strip_prefix("--controller=")).unwrap();
    let host = HostInfo { id: "newer".into(), zone: "z".to_owned(), ..HostInfo::default() };
    let register = async |version: u32| {
        let mut stream = TcpStream::connect(controller).await.unwrap();
        send_from_the_future(&mut stream, &Register { version, host: host.clone(), ..Register::default() }).await;
        if version == WIRE_VERSION + 1 {
            send_from_the_future(&mut stream, &FromAgent::default()).await;
        }
        (frame::read::<ToAgent>(&mut stream).await.unwrap(), stream)
    };
    assert!(register(WIRE_VERSION + 2).await.0.refusal.unwrap().contains("upgrade one version at a time"));
    let (ToAgent { topology, .. }, _open) = register(WIRE_VERSION + 1).await;
    eventually("it to be listed", async || cluster.status().await.hosts.into_iter().find(|it| it.id == host.id)).await;

    let topology = topology.unwrap();
    let peer = topology.hosts.iter().find(|it| it.id != host.id).unwrap();
    for (version, is_answered) in [(WIRE_VERSION + 1, true), (WIRE_VERSION + 2, false)] {
        let (mut stream, ping) =
            (TcpStream::connect(&peer.peer_address).await.unwrap(), Ping { sent_at: 7, known: None });
        let (cluster, from, to) = (topology.cluster.id, host.id.clone(), peer.id.clone());
        send_from_the_future(&mut stream, &Hello { version, cluster, from, to, lane: None, forwarding: false }).await;
        send_from_the_future(&mut stream, &ping).await;
        assert_eq!(frame::read::<Pong>(&mut stream).await.is_ok_and(|pong| pong.ping == ping), is_answered);
    }
}
