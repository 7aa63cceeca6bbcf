//! Property tests of slicing, frames and the codec, with random and with damaged input.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::control::{Control, Query};
use super::fault::{Fault, code_of, refusal};
use super::frame::{self, ALIGNMENT, ExtentTable, FrameKind, HEADER, Header};
use super::handshake::{Answer, Greeting};
use super::slicing::{BlockList, Cut, Place, Run};
use super::{codec, field};
use crate::error::{Error, ErrorKind};
use crate::id::GrantId;
use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Piece {
    region: u32,
    grant: u32,
    local: u64,
    remote: u64,
    len: u64,
}

#[derive(Debug, Default)]
struct Blocks {
    runs: Vec<Run>,
    places: Vec<Place>,
    plain: Vec<Piece>,
}

impl Blocks {
    fn list(&self) -> BlockList<'_> {
        BlockList { runs: &self.runs, places: &self.places }
    }

    fn pieces(&self, cut: &Cut) -> impl Iterator<Item = Piece> {
        cut.groups(self.list()).flat_map(|group| {
            let (region, grant) = (group.region, group.grant);
            group.local().zip(group.remote()).map(move |((local, len), (remote, _))| Piece {
                region,
                grant,
                local,
                remote,
                len,
            })
        })
    }

    fn slices(&self, bytes: u64, max_bytes: u64, max_blocks: usize) -> Vec<Cut> {
        let mut rest = self.list().cut(0, 0, bytes);
        let next =
            || (rest.bytes() > 0).then(|| rest.split_front(self.list(), max_bytes, max_blocks));
        std::iter::from_fn(next).collect()
    }
}

fn blocks(len: impl Strategy<Value = u64>) -> impl Strategy<Value = Blocks> {
    let run = (0..3u32, 0..3u32, len, vec((0..1u64 << 40, 0..1u64 << 40), 1..8));
    vec(run, 1..12).prop_map(|runs| {
        let mut blocks = Blocks::default();
        for (region, grant, len, places) in runs {
            blocks.runs.push(Run { region, grant, len, first: blocks.places.len() });
            for (local, remote) in places {
                blocks.places.push(Place { local, remote });
                blocks.plain.push(Piece { region, grant, local, remote, len });
            }
        }
        blocks
    })
}

fn each_byte(pieces: impl IntoIterator<Item = Piece>) -> Vec<(u32, u32, u64, u64)> {
    let bytes =
        |p: Piece| (0..p.len).map(move |at| (p.region, p.grant, p.local + at, p.remote + at));
    pieces.into_iter().flat_map(bytes).collect()
}

fn control() -> impl Strategy<Value = Control> {
    let fault = ".*".prop_map(|text| Fault::new(&Error::invalid(text)));
    prop_oneof![
        any::<u64>().prop_map(|bytes| Control::Credit { bytes }),
        (any::<u64>(), ".*")
            .prop_map(|(id, name)| Control::Query { id, query: Query::Name { name } }),
        any::<(u64, u128, u64)>().prop_map(|(id, grant, bytes)| Control::Offer {
            id,
            grant: GrantId(grant),
            bytes
        }),
        (any::<(u64, Vec<u8>)>(), proptest::option::of(fault))
            .prop_map(|((id, payload), failure)| Control::Notify { id, payload, failure }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7400), failure_persistence: None, ..Default::default() })]

    #[test]
    fn slices_cover_a_prefix_once_and_in_order(
        blocks in blocks(1..60u64), short_by in 0..100usize, max_bytes in 1..200u64, max_blocks in 1..8usize,
    ) {
        let mut expected = each_byte(blocks.plain.clone());
        expected.truncate(expected.len().saturating_sub(short_by));
        let cuts = blocks.slices(expected.len() as u64, max_bytes, max_blocks);
        for (index, cut) in cuts.iter().enumerate() {
            let pieces: Vec<Piece> = blocks.pieces(cut).collect();
            prop_assert_eq!(pieces.iter().map(|piece| piece.len).sum::<u64>(), cut.bytes());
            prop_assert!(cut.bytes() <= max_bytes && pieces.len() <= max_blocks);
            prop_assert!(cut.bytes() == max_bytes || pieces.len() == max_blocks || index == cuts.len() - 1);
        }
        prop_assert_eq!(each_byte(cuts.iter().flat_map(|cut| blocks.pieces(cut))), expected);
    }

    #[test]
    fn blocks_past_32_bits_are_cut_exactly(blocks in blocks((1u64 << 32) - 2..(1 << 32) + 2)) {
        let total = blocks.plain.iter().map(|block| block.len).sum();
        let mut joined: Vec<Piece> = Vec::new();
        for piece in blocks.slices(total, 1 << 30, 4096).iter().flat_map(|cut| blocks.pieces(cut)) {
            match joined.last_mut() {
                Some(last) if (last.local + last.len, last.remote + last.len) == (piece.local, piece.remote) => last.len += piece.len,
                _ => joined.push(piece),
            }
        }
        prop_assert_eq!(joined, blocks.plain);
    }

    #[test]
    fn a_request_places_every_byte_as_asked(pieces in vec((0..3u32, 0..12u64, 1..4u32), 1..60), tag: u64, before in 0..70usize) {
        let mut out = vec![0; before];
        let grant = |index| GrantId(u128::MAX - u128::from(index));
        let groups = pieces.chunk_by(|a, b| (a.0, a.2) == (b.0, b.2));
        let groups = groups.map(|group| (grant(group[0].0), group.iter().map(|piece| (piece.1, piece.2.into()))));
        frame::encode_request(FrameKind::Write, tag, groups, &mut out);
        let header = Header::decode(&field(&out, before)).unwrap();
        prop_assert_eq!((header.kind, header.tag, out.len()), (FrameKind::Write, tag, before + HEADER + header.table_len()));
        prop_assert_eq!(header.table_len() % ALIGNMENT, 0);

        let table = ExtentTable::decode(&header, &out[before + HEADER..]).unwrap();
        let keys: Vec<GrantId> = table.keys().collect();
        let found: Vec<_> = table.extents().map(|extent| (keys[usize::from(extent.key)], extent.offset, extent.len)).collect();
        let bytes = |(grant, offset, len): (GrantId, u64, u32)| (0..len).map(move |at| (grant, offset + u64::from(at)));
        let asked = pieces.iter().map(|&(index, offset, len)| (grant(index), offset, len));
        prop_assert!(found.iter().copied().flat_map(bytes).eq(asked.flat_map(bytes)));
        prop_assert!(found.windows(2).all(|two| (two[0].0, two[0].1 + u64::from(two[0].2)) != (two[1].0, two[1].1)));
    }

    #[test]
    fn a_damaged_request_is_refused_or_consistent(damage in vec((0..128usize, any::<u8>()), 1..4)) {
        let mut out = Vec::new();
        frame::encode_request(FrameKind::Read, 0, [0, 1].map(|id| (GrantId(id), [(9, 7)].into_iter())).into_iter(), &mut out);
        damage.into_iter().for_each(|(at, byte)| out[at] = byte);
        out.resize(limits::CONTROL_BYTES, 0);
        if let Ok(header) = Header::decode(&field(&out, 0)) && let Ok(table) = ExtentTable::decode(&header, &out[HEADER..]) {
            prop_assert!(header.bytes as usize <= limits::SLICE_BYTES);
            prop_assert_eq!(table.extents().map(|extent| extent.len).sum::<u32>(), header.bytes);
            prop_assert!(table.extents().all(|extent| usize::from(extent.key) < table.keys().count()));
        }
    }

    #[test]
    fn messages_survive_any_chunking(messages in vec(control(), 1..10), chunk in 1..100usize) {
        let (mut stream, mut pending, mut decoded) = (Vec::new(), Vec::new(), Vec::<Control>::new());
        messages.iter().for_each(|message| codec::encode(message, &mut stream));
        for bytes in stream.chunks(chunk) {
            pending.extend_from_slice(bytes);
            let mut rest = pending.as_slice();
            decoded.extend(std::iter::from_fn(|| codec::decode(&mut rest).unwrap()));
            pending = rest.to_vec();
        }
        prop_assert!(pending.is_empty());
        prop_assert_eq!(decoded, messages);
    }

    #[test]
    fn random_bytes_are_no_message(body in vec(any::<u8>(), 0..200)) {
        prop_assert!(codec::decode_body::<Control>(&body).is_err());
        prop_assert!(codec::decode_body::<Greeting>(&body).is_err());
        prop_assert!(codec::decode_body::<Answer>(&body).is_err());
    }
}

#[test]
fn every_error_code_reads_back() {
    for code in 1..=25 {
        assert_eq!(code_of(refusal(code).kind()), code);
    }
    assert_eq!(refusal(26).kind(), ErrorKind::Io);
}
