//! The rows of `Request::properties` keep the rules that routing and admission count on.

use std::time::Duration;

use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::state::CollectionId;
use ring_core::document::codec;
use ring_core::ports::host::{Destination, Ticket};
use ring_core::protocol::message::{Envelope, Request};
use ring_core::protocol::properties::{Access, Admission, Disk, ServedBy};
use ring_core::transport::link::Dispatch;
use ring_core::transport::queue::TrafficClass;

use crate::messages::assert_every_kind;
use crate::samples;
use crate::uses::{self, ME};

#[test]
fn the_properties_of_every_request_fit_together() {
    let state = &uses::states()[0];
    let requests = samples::requests(state, CollectionId(1));
    assert_every_kind(requests.clone());
    assert_every_kind(samples::lock_requests(state, CollectionId(1)));
    assert_every_kind(samples::ledger_requests(state, CollectionId(1)));
    for request in requests {
        let properties = request.properties();
        if TrafficClass::of(&request, 0).batches() {
            let shares = matches!(properties.served_by, ServedBy::Session);
            assert!(shares || request.for_link().is_some(), "{request:?} must go alone");
        }
        // A link keeps for itself exactly what its own node sends it as gossip.
        let envelope = Envelope::new(state, ME, request.clone());
        let dispatch =
            Dispatch::new(Ticket(1), Destination::Local, &envelope, None, Duration::ZERO);
        assert_eq!(
            dispatch.class == TrafficClass::Gossip,
            request.for_link().is_some(),
            "{request:?}"
        );
        let admission = match properties.access {
            Access::ReadsOther | Access::ChangesOther | Access::ReadsLedger => None,
            Access::Stages(_) => Some(Admission::NoLaterPlacement),
            _ => Some(Admission::SamePlacement),
        };
        if let Some(admission) = admission {
            let guards = (properties.admission, properties.disk);
            assert_eq!(guards, (admission, Disk::Checked), "{request:?} touches copies");
        }
        if matches!(request, Request::Ledger(_)) {
            assert_eq!(properties.disk, Disk::Checked, "{request:?} is about votes");
        }
    }
}

#[test]
fn no_request_about_a_transaction_goes_to_the_first_release() {
    for request in samples::requests(&uses::states()[0], CollectionId(1)) {
        // The first release knows the variants before this one.
        let first_new = codec::encode(&Request::CanRun(FeatureLevel::V2))[0];
        if codec::encode(&request)[0] > first_new {
            assert_eq!(request.properties().level, FeatureLevel::V2, "{request:?}");
        }
    }
}
