//! A say in who gets the server's last connections.
