//! Tests that a cluster with keys authenticates every port, and that one without keys serves only local programs.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use drystone_client::Login;
use drystone_localstack_tests::process::{self, assert_fails, build_drystone_command, run_and_assert_success};
use drystone_localstack_tests::{Cluster, WAIT_TIMEOUT, Workload, format_response, wait_until};
use drystone_protocol::operations::Operation;

/// Starts a cluster with keys, and writes its CA certificate, tokens and default password to its working directory.
async fn start_secured_cluster(flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(flags).with_keys().await;
    cluster.start_dev().await;
    for (file_name, subcommand) in [
        ("ca.pem", "show ca"),
        ("viewer", "show viewer-token"),
        ("admin", "show admin-token"),
        ("password", "password default"),
    ] {
        fs::write(cluster.get_path(file_name), cluster.run_cli(&format!("secrets {subcommand}")).await).unwrap();
    }
    cluster
}

#[tokio::test]
async fn a_password_authorizes_one_table_and_a_token_authorizes_one_role() {
    let cluster = start_secured_cluster(&["--partitions=4"]).await;
    cluster.run_cli("table create other").await;
    run_and_assert_success(&mut cluster.build_python_command("secured.py")).await;
    let password = cluster.get_login("default").password;
    let port = cluster.redis_address.replace("127.0.0.1:", "");
    let mut valkey_cli = process::build_isolated_command("valkey-cli");
    valkey_cli.args(["--tls", "-c", "-p", &port, "--cacert"]).arg(cluster.get_path("ca.pem"));
    valkey_cli.env("REDISCLI_AUTH", &password);
    assert_eq!(run_and_assert_success(valkey_cli.args(["strlen", "large-0"])).await.trim(), "3145728");

    // This connection starts unauthenticated.
    let mut connection = Login::default().connect(&cluster.redis_address).await.unwrap();
    let mut call_command = async |command: &[&str]| format_response(&connection.call(command).await.unwrap());
    let protected_commands =
        [&["GET", "k"][..], &["CLUSTER", "SLOTS"], &["INFO"], &["HELLO", "3"], &["DRYSTONE.EXPORT", "0", "", ""]];
    for command in protected_commands {
        assert!(call_command(command).await.starts_with("NOAUTH"), "{command:?}");
    }
    assert!(call_command(&["AUTH", "other", &password]).await.starts_with("WRONGPASS"));
    assert_eq!(call_command(&["AUTH", "nothing", &password]).await, call_command(&["AUTH", "guess"]).await);
    assert_eq!(call_command(&["AUTH", &password]).await, "OK");
    assert_eq!(call_command(&["DBSIZE"]).await, "4");
    assert_eq!(call_command(&["RESET"]).await, "RESET");
    assert!(call_command(&["DBSIZE"]).await.starts_with("NOAUTH"));
    assert!(call_command(&["SET", "k", &"v".repeat(20_000)]).await.contains("unauthenticated"));

    let build_token_command = |token_file: &str, command_line: &str| {
        let mut command = cluster.build_cli_command(&["--ca-file=ca.pem", "--token-file", token_file]);
        command.args(command_line.split(' ')).env_remove("DRYSTONE_SECRETS_FILE");
        command
    };
    let status_json = run_and_assert_success(&mut build_token_command("viewer", "status --json")).await;
    for command_line in ["scale 4", "table drop other --yes", "export default"] {
        assert_fails(&mut build_token_command("viewer", command_line), "allows only GET requests").await;
    }
    assert_fails(&mut build_token_command("password", "status"), "the bearer token is missing or invalid").await;
    assert_eq!(run_and_assert_success(&mut build_token_command("admin", "export default")).await.lines().count(), 4);

    let plaintext_url = cluster.admin_url.replace("https", "http");
    assert_fails(build_drystone_command().args(["status", "--admin", &plaintext_url]), "takes only HTTPS").await;
    cluster.assert_cli_fails("status --admin=http://127.0.0.1:1", "refusing to send a token").await;
    cluster.run_cli("secrets create others").await;
    cluster.assert_cli_fails("status --secrets-file others", "certificate").await;

    // No secret appears in the logs, the status or the events.
    let hosts = cluster.get_status().await.hosts;
    let agent_logs = hosts.iter().map(|host| fs::read_to_string(cluster.get_host_dir(host).join("agent.log")).unwrap());
    let all_output: String =
        agent_logs.chain([status_json, cluster.read_log("dev"), cluster.get_events().await]).collect();
    for file_name in ["keys", "admin", "viewer", "password"] {
        let secret = fs::read_to_string(cluster.get_path(file_name)).unwrap();
        assert!(!all_output.contains(secret.trim()), "the output contains the secret in file {file_name}");
    }
}

#[tokio::test]
async fn keys_are_rotated_under_load_and_the_old_key_is_rejected() {
    let cluster = start_secured_cluster(&["--partitions=4"]).await;
    let old_login = cluster.get_login("default");
    cluster.assert_cli_fails("secrets rotate retire", "the order is add, promote, retire").await;
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    // Waits until connecting with `login` succeeds on every host, or fails on every host if not `should_succeed`.
    let wait_for_login_result = async |login: &Login, should_succeed: bool| {
        for host in cluster.get_status().await.hosts {
            let check_result = async || (login.connect(&host.address).await.is_ok() == should_succeed).then_some(());
            wait_until("the host has reloaded the secrets file", check_result).await;
        }
    };

    cluster.run_cli("secrets rotate add").await;
    fs::copy(cluster.get_path("keys"), cluster.get_path("next")).unwrap();
    cluster.run_cli("secrets rotate promote --secrets-file next").await;
    let new_password = cluster.run_cli("secrets password default --secrets-file next").await.trim().to_owned();
    wait_for_login_result(&Login { password: new_password, ..cluster.get_login("default") }, true).await;
    cluster.assert_cli_fails("secrets rotate retire", "promote the new one first").await;
    workload.wait_for_progress().await;

    cluster.run_cli("secrets rotate promote").await;
    cluster.run_cli("secrets rotate promote").await;
    let old_plaintext_login = Login { trust: None, ..old_login.clone() };
    wait_for_login_result(&old_login, false).await;
    wait_for_login_result(&old_plaintext_login, true).await;
    workload.finish_without_errors(&cluster).await;

    // The new workload uses the new password. Only `old_connection` is authenticated with the old one.
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    let mut old_connection = old_plaintext_login.connect(&cluster.redis_address).await.unwrap();
    cluster.run_cli("secrets rotate retire").await;
    wait_for_login_result(&old_plaintext_login, false).await;
    workload.finish_without_errors(&cluster).await;
    assert!(format_response(&old_connection.call(&["GET", "k"]).await.unwrap()).starts_with("NOAUTH"));

    // Replacing a host opens new peer connections, which must work with only the new key.
    let workload = Workload::start(&cluster, WAIT_TIMEOUT).await;
    cluster.kill_host(&cluster.get_master("k").await).await;
    workload.finish(&cluster).await;
}

#[tokio::test]
async fn an_agent_with_other_keys_or_no_keys_is_rejected() {
    let dir = tempfile::tempdir().unwrap();
    let controller_address = format!("127.0.0.1:{}", process::allocate_port());
    let admin_address = format!("127.0.0.1:{}", process::allocate_port());
    let get_log_path = |name: &str| dir.path().join(format!("{name}.log"));
    let build_command = |command_line: &str| {
        let mut command = build_drystone_command();
        command.args(command_line.split(' ')).current_dir(&dir);
        command
    };
    let format_agent_command = |id: &str, extra_flags: &str| {
        format!(
            "agent --id {id} --zone z --dir {id} --backups backups --controller {controller_address} \
             --entry-listen 127.0.0.1:0 --peer-listen 127.0.0.1:0 --http-listen 127.0.0.1:0 {extra_flags}"
        )
    };

    for file_name in ["cluster-keys", "other-keys"] {
        run_and_assert_success(&mut build_command(&format!("secrets create {file_name}"))).await;
    }
    assert_fails(&mut build_command("secrets create cluster-keys"), "File exists").await;

    // Without keys, a process refuses to listen on an address other than loopback.
    assert_fails(&mut build_command(&format_agent_command("open", "--listen 0.0.0.0:0")), "drystone secrets create")
        .await;
    assert_fails(&mut build_command("controller --dir state --admin-listen 0.0.0.0:0"), "drystone secrets create")
        .await;
    assert!(!dir.path().join("open").exists() && !dir.path().join("state").exists());

    let spawn_process = |name: &str, command_line: String| {
        build_command(&command_line).stderr(fs::File::create(get_log_path(name)).unwrap()).spawn().unwrap()
    };
    let redis_address = format!("127.0.0.1:{}", process::allocate_port());
    let controller_command = format!(
        "controller --dir state --replicas 1 --partitions 1 --secrets-file cluster-keys \
         --agent-listen {controller_address} --admin-listen {admin_address}"
    );
    let member_flags = format!("--listen {redis_address} --secrets-file cluster-keys --require-tls");
    let _processes = [
        spawn_process("controller", controller_command),
        spawn_process("member", format_agent_command("member", &member_flags)),
        spawn_process("other", format_agent_command("other", "--listen 127.0.0.1:0 --secrets-file other-keys")),
        spawn_process("plain", format_agent_command("plain", "--listen 127.0.0.1:0")),
    ];
    for name in ["other", "plain"] {
        wait_until("the agent logs that it cannot connect to the controller", async || {
            fs::read_to_string(get_log_path(name)).unwrap().contains("not connected to a controller").then_some(())
        })
        .await;
    }
    run_and_assert_success(&mut build_command(&format!(
        "wait --hosts 1 --admin {admin_address} --secrets-file cluster-keys"
    )))
    .await;

    let mut plaintext_connection = Login::default().connect(&redis_address).await.unwrap();
    assert_eq!(format_response(&plaintext_connection.call(&["PING"]).await.unwrap()), "ERR this port takes only TLS");

    fs::set_permissions(dir.path().join("other-keys"), fs::Permissions::from_mode(0o644)).unwrap();
    assert_fails(&mut build_command("secrets show ca --secrets-file other-keys"), "chmod 600").await;
}

#[tokio::test]
async fn a_cluster_on_loopback_rejects_cross_site_requests() {
    let cluster = Cluster::start(&["--partitions=1"]).await;
    let http_client = process::create_http_client();
    let requests = [
        http_client.post(format!("{}/v1/scale", cluster.admin_url)).json(&serde_json::json!({"hosts": 4})),
        http_client.put(format!("{}/simulate", cluster.cloud_url)).json(&serde_json::json!({})),
        http_client.get(format!("{}/v1/status", cluster.admin_url)),
    ];
    for request in requests {
        for (header, value) in [("origin", "http://page.example"), ("host", "page.example")] {
            assert_eq!(request.try_clone().unwrap().header(header, value).send().await.unwrap().status(), 403);
        }
    }

    // The request line of this HTTP request is also a valid inline Redis command.
    let redis_request = http_client.request("SET".parse().unwrap(), format!("http://{}/k", cluster.redis_address));
    assert!(redis_request.send().await.is_err());
    assert_eq!(cluster.call_command("default", "DBSIZE").await, "0");
    assert_eq!(cluster.get_status().await.group.unwrap().desired, 3);
}

#[tokio::test]
async fn only_a_decommissioned_cluster_lets_its_group_scale_to_zero() {
    let cluster = Cluster::start(&["--partitions=2"]).await;
    let marker_file = cluster.get_dir().join("backups/decommissioned");
    cluster.call_command("default", "SET k last").await;
    cluster.assert_cli_fails("decommission", "nothing was changed").await;
    cluster.run_cli("decommission --yes").await;
    assert!(cluster.call_command("default", "SET k later").await.starts_with("READONLY"));
    cluster.run_cli("decommission --undo").await;
    assert!(!marker_file.exists());

    cluster.run_cli("decommission --yes").await;
    cluster.create_admin_client().apply_operation(&Operation::Reopen).await.unwrap();
    wait_until("the decommission marker is deleted", async || (!marker_file.exists()).then_some(())).await;
    cluster.wait_until_settled(3).await;
    assert_eq!(cluster.call_command("default", "APPEND k !").await, "5");

    run_and_assert_success(cluster.build_cli_command(&["decommission"]).env("DRYSTONE_DECOMMISSION_YES", "true")).await;
    assert!(marker_file.exists());
    let update_arguments =
        ["update-auto-scaling-group", "--auto-scaling-group-name=drystone-dev", "--min-size=0", "--desired-capacity=0"];
    run_and_assert_success(&mut cluster.build_autoscaling_command(&update_arguments)).await;
    wait_until("the group has no instances", async || {
        let arguments = ["describe-auto-scaling-groups", "--query=length(AutoScalingGroups[0].Instances)"];
        let instance_count = run_and_assert_success(&mut cluster.build_autoscaling_command(&arguments)).await;
        (instance_count.trim() == "0").then_some(())
    })
    .await;

    let new_cluster = Cluster::start(&["--partitions=2"]).await;
    let backup_dir = cluster.get_dir().join("backups");
    new_cluster.run_cli(&format!("backup restore --table default --yes --from {}", backup_dir.display())).await;
    assert_eq!(new_cluster.call_command("default", "GET k").await, "last!");
}
