//! A RESP2 connection to one agent.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::Poll;

use drystone_security::{Socket, Trust};
use tokio::io::{AsyncBufRead, AsyncWriteExt, BufStream};
use tokio::net::TcpStream;

use crate::Response;

/// A buffered connection that supports pipelining.
pub struct Connection(BufStream<Socket>);

/// The credentials and TLS settings of a connection. In Drystone, the user name selects the table.
#[derive(Clone, Default)]
pub struct Login {
    pub user: Option<String>,
    pub password: String,
    /// Enables TLS, and verifies the server's certificate against this authority.
    pub trust: Option<Trust>,
}

impl Login {
    pub fn new(table: &str, password: &str) -> Self {
        Self { user: Some(table.to_owned()), password: password.to_owned(), trust: None }
    }

    /// Connects to `address` and authenticates. Fails with [`ErrorKind::PermissionDenied`] if `AUTH` is rejected.
    pub async fn connect(&self, address: &str) -> io::Result<Connection> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let socket = match &self.trust {
            Some(trust) => trust.connect(address, stream).await?,
            None => Socket::Left(stream),
        };
        let mut connection = Connection(BufStream::new(socket));

        if self.user.is_some() || !self.password.is_empty() {
            let mut auth_command: Vec<&str> = vec!["AUTH"];
            auth_command.extend(self.user.as_deref());
            auth_command.push(&self.password);
            if let Response::Error(message) = connection.call(&auth_command).await? {
                return Err(io::Error::new(ErrorKind::PermissionDenied, message));
            }
        }
        Ok(connection)
    }
}

impl Connection {
    /// Connects without a password or TLS.
    pub async fn open(address: &str) -> io::Result<Self> {
        Login::default().connect(address).await
    }

    /// Sends `command` and waits for its response.
    pub async fn call(&mut self, command: &[impl AsRef<[u8]>]) -> io::Result<Response> {
        self.send(command).await?;
        self.receive().await
    }

    /// Writes `command` to the output buffer. To pipeline, call this several times before [`Self::receive`].
    pub async fn send(&mut self, command: &[impl AsRef<[u8]>]) -> io::Result<()> {
        self.0.write_all(format!("*{}\r\n", command.len()).as_bytes()).await?;
        for argument in command.iter().map(AsRef::as_ref) {
            self.0.write_all(format!("${}\r\n", argument.len()).as_bytes()).await?;
            self.0.write_all(argument).await?;
            self.0.write_all(b"\r\n").await?;
        }
        Ok(())
    }

    /// Returns whether the server has closed this idle connection or sent unsolicited data. Does not wait.
    pub async fn is_stale(&mut self) -> bool {
        std::future::poll_fn(|context| Poll::Ready(Pin::new(&mut self.0).poll_fill_buf(context).is_ready())).await
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.0.flush().await
    }

    /// Flushes the output buffer, then reads the next response.
    pub async fn receive(&mut self) -> io::Result<Response> {
        self.flush().await?;
        Response::read_from(&mut self.0).await
    }
}
