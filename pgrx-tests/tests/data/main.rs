//! Getting data in and out, and the example clients, as the manual gives them.

mod clients;
mod extended_json;
mod files;
mod sample;
mod support;
