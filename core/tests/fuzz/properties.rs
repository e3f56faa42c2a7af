//! The rows of `Request::properties` keep the rules that routing and admission count on.

use ring_core::cluster::state::CollectionId;
use ring_core::protocol::properties::{Access, Admission, Disk, ServedBy, Traffic};
use ring_core::transport::queue::TrafficClass;

use crate::messages::assert_every_kind;
use crate::{samples, uses};

#[test]
fn the_properties_of_every_request_fit_together() {
    let requests = samples::requests(&uses::states()[0], CollectionId(1));
    assert_every_kind(requests.clone());
    for request in requests {
        let properties = request.properties();
        if TrafficClass::of(&request, 0).batches() {
            assert!(matches!(properties.served_by, ServedBy::Session), "{request:?} must go alone");
        }
        // A link keeps for itself exactly what comes to it as gossip.
        assert_eq!(
            properties.traffic == Traffic::Gossip,
            request.for_link().is_some(),
            "{request:?}"
        );
        if !matches!(properties.access, Access::ReadsOther | Access::ChangesOther) {
            let guards = (properties.admission, properties.disk);
            assert_eq!(
                guards,
                (Admission::SamePlacement, Disk::Checked),
                "{request:?} touches copies"
            );
        }
    }
}
