/// Where a [`Connection`](crate::Connection) is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConnectionState {
    /// It has no link, and will dial when it is next used.
    Idle,
    /// It is dialling, or shaking hands.
    Connecting,
    /// Transfers can move.
    Connected,
    /// One end has asked to disconnect, and the transfers of both are draining.
    Disconnecting,
    /// It has ended for good, and so have its transfers.
    Closed,
}
