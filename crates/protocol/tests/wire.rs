//! Wire compatibility tests. `wire-N.bin` contains these messages as version N encoded them, and must never change.

use std::fmt::Debug;

use bytes::BytesMut;
use drystone_protocol::control::*;
use drystone_protocol::peer::*;
use drystone_protocol::topology::*;
use drystone_protocol::*;
use proptest::prelude::*;
use prost::Message;

const PARTITION: PartitionId = PartitionId { table: 2, number: 3 };
const EPOCH: Epoch = Epoch(4);
const REPLICA: ReplicaId = ReplicaId(5);
const POSITION: Position = Position { epoch: EPOCH, index: 6 };

/// Decodes the frames that an earlier build recorded, and encodes the same messages with this build.
struct FrameChecker {
    recorded_frames: BytesMut,
    encoded_frames: BytesMut,
}

impl FrameChecker {
    fn assert_next_frame<M: Message + Default + PartialEq + Debug>(&mut self, expected: M) {
        frame::encode(&expected, &mut self.encoded_frames);
        assert_eq!(frame::decode(&mut self.recorded_frames).unwrap(), Some(expected));
    }
}

fn build_member() -> Member {
    Member { host: "i-1".into(), replica: REPLICA }
}

fn build_host_info() -> HostInfo {
    HostInfo {
        id: "i-1".into(),
        zone: "z".into(),
        rack: Some("r".into()),
        address: "a:1".into(),
        peer_address: "a:2".into(),
        entry_address: "a:3".into(),
    }
}

fn build_discarded_table() -> DiscardedTable {
    DiscardedTable { table_id: 26, reason: "bad".into() }
}

fn build_cluster() -> Cluster {
    let load_source = LoadSource {
        url: "s3://b".into(),
        cluster: Some(ClusterId(27)),
        table_id: 28,
        checksums: vec![29],
        taken_at: 30,
    };
    let table = Table {
        id: 2,
        name: "t".into(),
        partition_count: 31,
        replication_factor: 3,
        durability: 1,
        options: [("compression".to_owned(), "zstd".to_owned())].into(),
        kind: 2,
        state: 1,
        load_source: Some(load_source),
    };
    Cluster {
        id: ClusterId(7),
        revision: 32,
        tables: vec![table],
        dropped_table_ids: vec![33],
        discarded_tables: vec![build_discarded_table()],
        closed: true,
        released: false,
        raised_feature_version: None,
        has_verified_final_backup: false,
    }
}

fn check_peer_messages(checker: &mut FrameChecker) {
    checker.assert_next_frame(Hello {
        version: 1,
        cluster: ClusterId(7),
        from: "i-1".into(),
        to: "i-2".into(),
        loop_index: Some(8),
        is_forwarding: true,
    });
    checker.assert_next_frame(Pong {
        ping: Ping { sent_at: 9, known_version: Some(10) },
        version: 11,
        promises: vec![ReplicaPromise { replica: REPLICA, promised_epoch: EPOCH }],
        awaiting_controller: true,
    });

    let call = ForwardedCall { arguments: vec!["GET".into(), "k".into()], is_write: true, allows_follower_read: false };
    checker.assert_next_frame(ForwardRequest { id: 12, partition: PARTITION, calls: vec![call] });
    checker.assert_next_frame(ForwardResponse { id: 12, replies: "answers".into() });

    let bodies = [
        MessageBody::Append(Append {
            previous: POSITION,
            entries: vec![Entry { epoch: EPOCH, payload: "payload".into() }],
            commit_index: 13,
            retention_index: 14,
            rewind_count: 15,
            ack_on_receive: true,
        }),
        MessageBody::Ack(Ack { received_index: 16, durable_index: 17, commit_index: 18 }),
        MessageBody::Reject(Reject { rewind_count: 19, rejected_index: 20, hint_index: 21, last_index: 22 }),
        MessageBody::Restore(23),
        MessageBody::RequestBackup(24),
    ];
    for body in bodies {
        checker.assert_next_frame(Envelope {
            partition: PARTITION,
            epoch: EPOCH,
            from: REPLICA,
            to: ReplicaId(25),
            body: Some(body),
        });
    }
}

fn check_agent_messages(checker: &mut FrameChecker) {
    checker.assert_next_frame(Register {
        version: 1,
        cluster: Some(build_cluster()),
        host: build_host_info(),
        pid: Some(34),
        run_id: 35,
        peers: vec![build_host_info()],
        backup_url: "s3://c".into(),
        release_version: "0.1.0".into(),
        http_address: "a:4".into(),
        max_feature_version: None,
    });

    let error = Some("failed".to_owned());
    let recovery_point = RecoveryPoint { last_position: POSITION, time: 36 };
    let report = ReplicaReport {
        identity: ReplicaIdentity { partition: PARTITION, replica: REPLICA, lineage: 37 },
        promised_epoch: EPOCH,
        seal: Some(SealReport { last_position: POSITION, lease_micros: 38 }),
        master: Some(MasterReport {
            stage: 2,
            learners: vec![build_member()],
            caught_up: vec![REPLICA],
            lagging: vec![ReplicaId(39)],
        }),
        restart_epoch: Some(Epoch(40)),
        restoring: true,
        has_pending_replies: false,
        has_data: true,
    };
    checker.assert_next_frame(FromAgent {
        health: HostHealth {
            suspects: vec!["i-1".into()],
            unhealthy_reason: Some("sick".into()),
            stopping: true,
            restored_bytes: 44,
            bucket_error: Some("denied".into()),
            termination_notice: Some("spot".into()),
            data_bytes: 45,
            free_bytes: 46,
            revision: 47,
            failed_loads: vec![build_discarded_table()],
            backed_up_until: Some(48),
        },
        replicas: Some(ReplicaReports { reports: vec![report] }),
        digests: vec![Digest { marker: 49, key_count: 50, hash: "h".into(), error: error.clone() }],
        recovery_reports: vec![RecoveryReport {
            marker: 51,
            replica: recovery_point,
            backup: Some(recovery_point),
            error: error.clone(),
        }],
        backup_results: vec![BackupResult { partition: PARTITION, round: 52, taken_at: 53, uploaded_bytes: 54, error }],
        activity: Some(Activity {
            client_count: 55,
            reads_per_second: 56,
            writes_per_second: 57,
            lag_millis_by_host: [("i-2".to_owned(), 41)].into(),
            restores: vec![RestoreProgress { partition: PARTITION, done_bytes: 42, total_bytes: 43 }],
        }),
    });
}

fn check_controller_messages(checker: &mut FrameChecker) {
    let voters = vec![Voter { member: build_member(), domain: "z".into() }];
    let config = PartitionConfig { epoch: EPOCH, master: build_member(), voters, min_copies: 2, durability: 1 };
    let commands = [
        ReplicaCommand::Create(58),
        ReplicaCommand::Seal("i-1".into()),
        ReplicaCommand::TransferLog(build_member()),
        ReplicaCommand::BecomeMaster(BecomeMaster { config, required_position: POSITION }),
        ReplicaCommand::Activate(Activate { learners: vec![build_member()] }),
        ReplicaCommand::Drop(()),
        ReplicaCommand::Verify(59),
        ReplicaCommand::ReportRecoveryPoints(60),
        ReplicaCommand::ForceRestore(61),
        ReplicaCommand::SetLineage(62),
        ReplicaCommand::LoadInitialData(true),
        ReplicaCommand::BackUp(63),
    ];
    let orders = commands.map(|command| Order {
        partition: PARTITION,
        replica: Some(REPLICA),
        epoch: EPOCH,
        command: Some(command),
    });
    let route =
        Route { epoch: EPOCH, master: Some("i-1".into()), followers: vec!["i-2".into()], learners: vec!["i-3".into()] };

    checker.assert_next_frame(ToAgent {
        topology: Some(Topology {
            cluster: build_cluster(),
            hosts: vec![build_host_info()],
            suspects: vec!["i-1".into()],
            tables: vec![TableRoutes { id: 2, routes: vec![route.clone()] }],
            transfer_rate: 64,
            fully_replicated: true,
            retention_millis: 65,
        }),
        orders: orders.into(),
        rejection_reason: Some("no".into()),
        changes: Some(TopologyDelta {
            hosts: vec![build_host_info()],
            removed_hosts: vec!["i-4".into()],
            suspects: vec!["i-1".into()],
            routes: vec![RouteUpdate { partition: PARTITION, route }],
            fully_replicated: true,
        }),
    });
}

#[test]
fn encoding_is_compatible_with_version_1() {
    let recorded_frames = &include_bytes!("wire-1.bin")[..];
    let mut checker = FrameChecker { recorded_frames: recorded_frames.into(), encoded_frames: BytesMut::new() };
    check_peer_messages(&mut checker);
    check_agent_messages(&mut checker);
    check_controller_messages(&mut checker);
    assert_eq!(checker.encoded_frames, recorded_frames);
}

#[test]
fn unknown_command_or_message_body_is_ignored() {
    let append_unknown_field = |mut bytes: Vec<u8>| {
        prost::encoding::uint64::encode(999, &1, &mut bytes);
        bytes
    };
    assert_eq!(Order::decode(&*append_unknown_field(Order::default().encode_to_vec())).unwrap().command, None);
    assert_eq!(Envelope::decode(&*append_unknown_field(Envelope::default().encode_to_vec())).unwrap().body, None);
}

proptest! {
    #[test]
    fn frames_decode_at_any_chunk_size(ids: Vec<String>, chunk_size in 1..100usize) {
        let ids: Vec<HostId> = ids.into_iter().map(HostId::from).collect();
        let mut encoded_frames = BytesMut::new();
        for id in &ids {
            frame::encode(id, &mut encoded_frames);
        }

        let mut input = BytesMut::new();
        let mut decoded_ids = Vec::new();
        for chunk in encoded_frames.chunks(chunk_size) {
            input.extend_from_slice(chunk);
            while let Some(id) = frame::decode::<HostId>(&mut input).unwrap() {
                decoded_ids.push(id);
            }
        }

        prop_assert_eq!(decoded_ids, ids);
        prop_assert_eq!(input.len(), 0);
    }
}
