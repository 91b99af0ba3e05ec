//! Serves the agents' connections: receives reports, and sends orders and topology updates.

use std::convert::Infallible;
use std::future::ready;
use std::io;
use std::sync::Arc;

use drystone_protocol::control::{FromAgent, Order, Register, ToAgent};
use drystone_protocol::{HostId, Time, frame};
use drystone_security::{Guard, Socket};
use tokio::io::{AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;

use super::Term;

const MAX_QUEUED_ORDERS: usize = 16_384;

/// Serves agents during `term`. Dropping this future closes every connection, so the agents look for the next leader.
pub(super) async fn accept_connections(term: &Arc<Term>, guard: &Guard, listener: &TcpListener) -> Infallible {
    let mut connections = JoinSet::new();
    loop {
        let stream = frame::accept(listener).await;
        let term = term.clone();
        let guard = guard.clone();
        connections.spawn(async move {
            if let Err(error) = run_session(&term, &guard, stream).await {
                tracing::debug!(%error, "an agent's connection ended");
            }
        });
        while connections.try_join_next().is_some() {}
    }
}

/// Closes each new connection immediately. It runs while this controller is not the leader.
pub(super) async fn reject_connections(listener: &TcpListener) -> Infallible {
    loop {
        drop(frame::accept(listener).await);
    }
}

async fn run_session(term: &Term, guard: &Guard, stream: TcpStream) -> io::Result<()> {
    let (mut socket, registration): (Socket, Register) = guard.accept_member(stream).await?;
    let host = registration.host.id.clone();
    let registration_result = frame::check_version(registration.version)
        .map_err(|error| error.to_string())
        .and_then(|()| term.controller.lock().register_agent(registration, Time::now()).map_err(|error| error.message));
    if let Err(reason) = registration_result {
        return frame::write(&mut socket, &ToAgent { rejection_reason: Some(reason), ..ToAgent::default() }).await;
    }

    // Replacing the host's sender ends its previous session, if that is still open.
    let (order_sender, order_receiver) = mpsc::channel(MAX_QUEUED_ORDERS);
    let weak_order_sender = order_sender.downgrade();
    term.order_senders.lock().insert(host.clone(), order_sender);

    let report_received = Notify::new();
    let (reader, writer) = tokio::io::split(socket);
    let mut reader = BufReader::new(reader);
    let send_after_first_report = async {
        // The first report may show that the store is out of date, in which case the topology must not be sent.
        report_received.notified().await;
        term.wait_for_step().await;
        send_messages(term, order_receiver, writer).await
    };
    let result = tokio::select! {
        result = receive_reports(term, &host, &mut reader, &report_received) => result,
        result = send_after_first_report => result,
    };

    let mut order_senders = term.order_senders.lock();
    let is_latest_session = weak_order_sender.strong_count() > 0;
    if is_latest_session {
        order_senders.remove(&host);
        term.controller.lock().handle_disconnect(&host);
        term.step_requested.notify_one();
    }
    result
}

async fn receive_reports(
    term: &Term,
    host: &HostId,
    reader: &mut BufReader<ReadHalf<Socket>>,
    report_received: &Notify,
) -> io::Result<()> {
    loop {
        let report: FromAgent = frame::read(reader).await?;
        let needs_step = term.controller.lock().handle_report(host, report, Time::now());
        if needs_step {
            term.step_requested.notify_one();
        }
        report_received.notify_one();
    }
}

/// Sends topology frames and orders, until `order_receiver` is closed or a write fails.
async fn send_messages(
    term: &Term,
    mut order_receiver: mpsc::Receiver<Order>,
    mut writer: WriteHalf<Socket>,
) -> io::Result<()> {
    loop {
        let (snapshot_frame, mut topology_frames) = term.topology_publisher.subscribe().await;
        writer.write_all(&snapshot_frame).await?;

        let mut message = ToAgent::default();
        loop {
            writer.flush().await?;
            tokio::select! {
                // An order can depend on a topology change. That change is always published first, and must be sent first.
                biased;
                result = topology_frames.recv() => match result {
                    Ok(frame) => writer.write_all(&frame).await?,
                    // The receiver has lagged, so the outer loop restarts from a full snapshot.
                    Err(_) => break,
                },
                () = ready(()), if !message.orders.is_empty() => {
                    frame::write(&mut writer, &std::mem::take(&mut message)).await?;
                }
                order_count = order_receiver.recv_many(&mut message.orders, MAX_QUEUED_ORDERS) => {
                    if order_count == 0 {
                        return Ok(());
                    }
                }
            }
        }
    }
}
