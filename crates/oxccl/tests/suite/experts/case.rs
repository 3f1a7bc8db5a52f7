//! One step of a mixture of experts on all ranks, and what it must give, worked out a token at a time.

use oxccl_core::raw::experts::{Combine, Dispatch, ExpertPlan, ExpertShape};
use oxccl_core::raw::{DataType, ExpertLayout, Op, TokenFormat};

use crate::rank::Rank;
use crate::reference::{self, narrow, quantize, widen};

/// What outputs hold where a call must not write.
const BLANK: u8 = 0x5a;

#[derive(Clone)]
pub struct Token {
    pub values: Vec<u16>,
    pub ids: Vec<i64>,
    pub weights: Vec<f32>,
}

#[derive(Clone)]
pub struct Case {
    pub plan: ExpertPlan,
    pub layout: ExpertLayout,
    pub format: TokenFormat,
    pub scales_by_column: bool,
    pub is_weighted: bool,
    /// Of every rank.
    pub tokens: Vec<Vec<Token>>,
}

impl Case {
    /// `id` is asked for each id of each token.
    pub fn new(
        plan: &ExpertPlan,
        (layout, format): (ExpertLayout, TokenFormat),
        tokens: &[usize],
        random: &mut fastrand::Rng,
        id: impl Fn(&mut fastrand::Rng) -> i64,
    ) -> Self {
        let ExpertShape { top_k, hidden, .. } = plan.shape;
        let mut token = |_| {
            // Magnitudes differ, so that another order of addition, or another group's scale, gives other bits.
            let mut value = |at: usize| (random.f32() - 0.5) * (1 << (random.usize(..5) + at / 128 % 3)) as f32;
            let mut values: Vec<_> = (0..hidden).map(|at| narrow(plan.data_type, value(at)) as u16).collect();
            match random.u8(..16) {
                0 => values[..128].fill(0),
                1 => values[5] = narrow(plan.data_type, f32::INFINITY) as u16,
                2 => values[70] = narrow(plan.data_type, f32::NAN) as u16,
                _ => {}
            }
            let ids = (0..top_k).map(|_| id(random)).collect();
            Token { values, ids, weights: (0..top_k).map(|_| random.f32()).collect() }
        };
        let tokens = tokens.iter().map(|&count| (0..count).map(&mut token).collect()).collect();
        let is_weighted = layout == ExpertLayout::ExpertMajor && random.u8(..4) > 0;
        Self { plan: plan.clone(), layout, format, scales_by_column: random.bool(), is_weighted, tokens }
    }

    fn own(&self) -> &[Token] {
        &self.tokens[self.plan.rank]
    }

    fn own_expert(&self, id: i64) -> Option<usize> {
        let experts = self.plan.shape.experts / self.tokens.len();
        (id >= 0 && id as usize / experts == self.plan.rank).then(|| id as usize % experts)
    }

    /// The sender and the token of each row in each of this rank's matrices.
    fn matrices(&self) -> Vec<Vec<(usize, usize)>> {
        let all = self.tokens.iter().enumerate().flat_map(|(sender, own)| (0..own.len()).map(move |at| (sender, at)));
        let takes = |matrix: usize, (sender, at): (usize, usize)| {
            let mut experts = self.tokens[sender][at].ids.iter().filter_map(|&id| self.own_expert(id));
            match self.layout {
                ExpertLayout::ExpertMajor => experts.any(|expert| expert == matrix),
                layout => experts.next().is_some() && (layout == ExpertLayout::Flat || sender == matrix),
            }
        };
        (0..self.plan.matrices(self.layout))
            .map(|matrix| all.clone().filter(|&it| takes(matrix, it)).collect())
            .collect()
    }

    /// Just enough on even ranks, and with rows to spare on odd ones.
    pub fn room(&self) -> usize {
        self.matrices().iter().map(Vec::len).max().unwrap() + self.plan.rank % 2 * 3
    }

    /// A token's row and scales as they arrive.
    fn payload(&self, token: &Token) -> (Vec<u8>, Vec<f32>) {
        if self.format == TokenFormat::Plain {
            return (bytemuck::cast_slice(&token.values).into(), Vec::new());
        }
        let values: Vec<_> = token.values.iter().map(|&bits| widen(self.plan.data_type, bits.into())).collect();
        quantize(&values, self.format == TokenFormat::QuantizeToPowersOfTwo)
    }

    fn blank(rank: &Rank, bytes: usize) -> usize {
        rank.buffer(&vec![BLANK; bytes + 16], false).addr()
    }

    pub fn dispatch(&self, rank: &Rank, room: usize) -> Dispatch {
        let (plan, layout, format, own) = (&self.plan, self.layout, self.format, self.own());
        let (rows, has_ids) = (plan.matrices(layout) * room, layout != ExpertLayout::ExpertMajor);
        let given = |token: &Token| match format {
            TokenFormat::Fp8 => self.payload(token),
            _ => (bytemuck::cast_slice(&token.values).into(), Vec::new()),
        };
        let (input, scales): (Vec<_>, Vec<_>) = own.iter().map(given).unzip();
        let for_ids = |size: usize| if has_ids { Self::blank(rank, size * rows * plan.shape.top_k) } else { 0 };
        Dispatch {
            tokens: own.len(),
            format,
            input: rank.buffer(&input.concat(), false).addr(),
            scales: rank.buffer(&scales.concat(), false).addr(),
            ids: rank.buffer(&own.iter().flat_map(|token| token.ids.clone()).collect::<Vec<_>>(), false).addr(),
            weights: rank.buffer(&own.iter().flat_map(|token| token.weights.clone()).collect::<Vec<_>>(), false).addr(),
            layout,
            room,
            output: Self::blank(rank, rows * plan.row_bytes(format)),
            output_scales: Self::blank(rank, rows * plan.scale_bytes(format)),
            scales_by_column: self.scales_by_column,
            output_ids: for_ids(8),
            output_weights: for_ids(4),
            sources: Self::blank(rank, 4 * rows),
            counts: Self::blank(rank, 4 * plan.counts(layout)),
            route: Self::blank(rank, 4 * plan.route(layout).len),
        }
    }

    #[track_caller]
    fn compare<T: bytemuck::Pod>(&self, rank: &Rank, name: &str, address: usize, expected: &[T]) {
        let expected = [bytemuck::cast_slice(expected), &[BLANK; 16]].concat();
        let found = rank.read::<u8>(address as *const u8, expected.len());
        let wrong = found.iter().zip(&expected).position(|(found, expected)| found != expected);
        let tokens: Vec<_> = self.tokens.iter().map(Vec::len).collect();
        assert_eq!(wrong, None, "the first wrong byte of {name}: {:?}, {:?}, {tokens:?}", self.layout, self.format);
    }

    #[track_caller]
    pub fn check_dispatch(&self, rank: &Rank, call: &Dispatch) {
        let (ExpertShape { top_k, max_tokens, .. }, matrices, room) = (self.plan.shape, self.matrices(), call.room);
        let (rows, row_bytes) = (matrices.len() * room, self.plan.row_bytes(self.format));
        let (groups, blank) = (self.plan.scale_bytes(self.format) / 4, u32::from_ne_bytes([BLANK; 4]));
        let (mut output, mut scales) = (vec![BLANK; rows * row_bytes], vec![blank; rows * groups]);
        let (mut ids, mut weights, mut sources) =
            (vec![-1i64; rows * top_k], vec![0f32; rows * top_k], vec![blank; rows]);
        let mut counts = vec![0u32; self.plan.counts(self.layout)];
        for (matrix, tokens) in matrices.iter().enumerate() {
            for (place, &(sender, at)) in tokens.iter().enumerate() {
                let (row, token) = (matrix * room + place, &self.tokens[sender][at]);
                let (bytes, own_scales) = self.payload(token);
                output[row * row_bytes..][..row_bytes].copy_from_slice(&bytes);
                for (group, scale) in own_scales.iter().enumerate() {
                    let by_column = (matrix * groups + group) * room + place;
                    scales[if self.scales_by_column { by_column } else { row * groups + group }] = scale.to_bits();
                }
                for (k, expert) in token.ids.iter().enumerate().filter_map(|(k, &id)| Some((k, self.own_expert(id)?))) {
                    (ids[row * top_k + k], weights[row * top_k + k]) = (expert as i64, token.weights[k]);
                }
                sources[row] = (sender * max_tokens + at) as u32;
                counts[if self.layout == ExpertLayout::ExpertMajor { matrix } else { sender }] += 1;
            }
        }
        self.compare(rank, "the counts", call.counts, &counts);
        self.compare(rank, "the sources", call.sources, &sources);
        self.compare(rank, "the scales", call.output_scales, &scales);
        self.compare(rank, "the rows", call.output, &output);
        if call.output_ids != 0 {
            self.compare(rank, "the ids", call.output_ids, &ids);
            self.compare(rank, "the weights", call.output_weights, &weights);
        }
        self.compare::<u8>(rank, "what follows the route", call.route + 4 * self.plan.route(self.layout).len, &[]);
    }

    /// What an expert, or in the other layouts a rank, makes of a token.
    fn result(&self, token: &Token, maker: usize) -> impl Iterator<Item = u16> {
        let (kind, factor) = (self.plan.data_type, 0.37 * (maker % 7) as f32 - 1.0);
        token.values.iter().map(move |&bits| narrow(kind, widen(kind, bits.into()) * factor) as u16)
    }

    pub fn combine(&self, rank: &Rank, dispatch: &Dispatch) -> Combine {
        let (Dispatch { tokens, layout, room, route, .. }, hidden) = (*dispatch, self.plan.shape.hidden);
        let matrices = self.matrices();
        let mut input = vec![0x7fffu16; matrices.len() * room * hidden];
        for (matrix, rows) in matrices.iter().enumerate() {
            let is_expert = layout == ExpertLayout::ExpertMajor;
            let maker = if is_expert { self.plan.rank * matrices.len() + matrix } else { self.plan.rank };
            let results = rows.iter().flat_map(|&(sender, at)| self.result(&self.tokens[sender][at], maker));
            input[matrix * room * hidden..].iter_mut().zip(results).for_each(|(to, bits)| *to = bits);
        }
        let (input, weights) = (rank.buffer(&input, false).addr(), if self.is_weighted { dispatch.weights } else { 0 });
        Combine { tokens, layout, room, route, input, weights, output: Self::blank(rank, 2 * tokens * hidden) }
    }

    /// The host of a rank's, if it is another than this rank's and its rows come as one sum.
    fn summing_host(&self, rank: usize) -> Option<usize> {
        let hosts = reference::HOSTS.get()?;
        let host = hosts.get(rank).filter(|&&host| host != hosts[self.plan.rank]);
        host.copied().filter(|_| self.layout == ExpertLayout::Flat)
    }

    #[track_caller]
    pub fn check_combine(&self, rank: &Rank, call: &Combine) {
        let (kind, per_rank): (DataType, _) = (self.plan.data_type, self.plan.shape.experts / self.tokens.len());
        let add = |sums: &mut Vec<f32>, terms: Vec<f32>| sums.iter_mut().zip(terms).for_each(|(sum, it)| *sum += it);
        let mut expected = Vec::new();
        for token in self.own() {
            let (mut rows, mut makers) = (Vec::<(Option<usize>, Vec<f32>)>::new(), Vec::new());
            for (&id, &weight) in token.ids.iter().zip(&token.weights).filter(|(id, _)| **id >= 0) {
                let maker = id as usize / if self.layout == ExpertLayout::ExpertMajor { 1 } else { per_rank };
                if self.is_weighted || !makers.contains(&maker) {
                    let (weight, host) = (if self.is_weighted { weight } else { 1.0 }, self.summing_host(maker));
                    let terms = self.result(token, maker).map(|bits| widen(kind, bits.into()) * weight).collect();
                    match rows.iter_mut().find(|row| host.is_some() && row.0 == host) {
                        Some((_, sums)) => add(sums, terms),
                        None => rows.push((host, terms)),
                    }
                }
                makers.push(maker);
            }
            let mut sums = vec![0f32; token.values.len()];
            for (host, terms) in rows {
                let round = |term| if host.is_some() { widen(kind, narrow(kind, term)) } else { term };
                add(&mut sums, terms.into_iter().map(round).collect());
            }
            // A maximum of one makes a NaN the canonical one.
            expected.extend(sums.iter().map(|&sum| reference::reduce(kind, Op::Max, &[narrow(kind, sum)], &[]) as u16));
        }
        self.compare(rank, "the sums", call.output, &expected);
    }
}
