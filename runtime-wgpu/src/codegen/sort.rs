//! Sorts. An *entry* is a position and its key as one unsigned number, so no two are equal.
//!
//! First each workgroup sorts a tile of short *runs* in its own memory, by a bitonic network. Then each
//! pass merges four runs into one: every entry searches the other three, and so learns its own place.
//! A run keeps only as many entries as are wanted of the whole line. Passes that a line is too short for
//! have no workgroups, and the last that has any writes the result.

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{AxisSet, Form, Kernel, MAX_INDEX, Role, Schedule, Slot, Ty, Value};

use super::capabilities::Capabilities;
use super::program::{ShaderProgram, div_ceil};
use super::wgsl::{Point, Prepared, Shader};

/// The workgroup memory that every device has.
const TILE_BYTES: u32 = 16 << 10;

/// How many runs a pass merges.
const WAYS: u32 = 4;

/// The length of the first runs, a power of two.
#[derive(Clone, Copy)]
struct FirstRuns(u32);

/// A sort of some value of a kernel.
pub(super) struct Sort {
    pub key: Value,
    /// The axes that select a line, and those along it.
    pub axes: [AxisSet; 2],
    /// How many positions of each line are wanted.
    pub wanted: Dim,
    /// Where they go, as `i64`s.
    pub output: Slot,
}

/// A [`Sort`] being written.
struct Passes<'a> {
    sort: &'a Sort,
    lines: Dim,
    length: Dim,
    /// In an entry: 2 or 4.
    words: u32,
}

pub(super) fn schedules(kernel: &Kernel, key: Value, sizes: &Sizes) -> Vec<Schedule> {
    let longest = TILE_BYTES / 4 / entry_words(kernel.body.ty(key));
    let length = kernel.extent(Role::Depth).evaluate(sizes).unwrap_or(MAX_INDEX);
    let run = (length.clamp(2, longest.into()) as u32).next_power_of_two();
    let runs = [run].into_iter().chain((run == longest).then_some(run / WAYS));
    runs.map(|run| Schedule::new(format!("sort/run{run}"), "sort", FirstRuns(run))).collect()
}

pub(super) fn generate(
    kernel: &Kernel,
    schedule: &Schedule,
    caps: &Capabilities,
) -> Option<ShaderProgram> {
    let FirstRuns(run) =
        if schedule.generic { FirstRuns(u32::MAX) } else { *schedule.parameters().ok()? };
    let (prepared, mut program) = (Prepared::new(kernel.clone(), caps), ShaderProgram::default());
    let Form::Sort { key } = prepared.kernel.form else { return None };
    let axes = [Role::Row, Role::Depth].map(|role| kernel.axes_of(role));
    let sort = Sort { key, axes, wanted: kernel.extent(Role::Column), output: prepared.outputs[0] };
    sort.append(&mut program, &prepared, run);
    Some(program)
}

fn entry_words(key: Ty) -> u32 {
    if key == Ty::I64 { 4 } else { 2 }
}

impl Sort {
    /// Adds its passes, with first runs of up to `run` entries.
    pub fn append(&self, program: &mut ShaderProgram, prepared: &Prepared, run: u32) {
        let (kernel, threads) = (&prepared.kernel, prepared.caps.threads());
        let [lines, length] = self.axes.map(|axes| kernel.positions(axes));
        let passes =
            Passes { sort: self, lines, length, words: entry_words(kernel.body.ty(self.key)) };
        let (run, longest) = (run.min(passes.tile()), passes.length.known().unwrap_or(MAX_INDEX));
        let widths =
            std::iter::successors(Some(i64::from(run)), |width| Some(width * i64::from(WAYS)));
        let widths = Vec::from_iter(widths.take_while(|&width| width < longest));
        let arrays =
            Vec::from_iter(widths.iter().take(2).map(|_| program.add_scratch(passes.bytes())));
        let array = |pass: usize| (pass < widths.len()).then(|| arrays[pass % 2]);
        program
            .passes
            .push(Shader::write_pass(prepared, threads, |it| passes.tiles(it, run, array(0))));
        for (nth, &width) in widths.iter().enumerate() {
            let merge =
                |shader: &mut Shader| passes.merge(shader, width, arrays[nth % 2], array(nth + 1));
            program.passes.push(Shader::write_pass(prepared, threads, merge));
        }
    }
}

impl Passes<'_> {
    /// The entries that a workgroup holds.
    fn tile(&self) -> u32 {
        TILE_BYTES / 4 / self.words
    }

    /// The size of an array of all the entries.
    fn bytes(&self) -> Dim {
        &self.lines * &self.length * i64::from(4 * self.words)
    }

    fn less(&self, shader: &Shader, a: &str, b: &str) -> String {
        let less =
            |part: &str| shader.call("u64", "lt", &[&format!("{a}{part}"), &format!("{b}{part}")]);
        match self.words {
            2 => less(""),
            _ => format!("select({}, {}, {a}.z == {b}.z)", less(".zw"), less(".xy")),
        }
    }

    /// Sorts runs of `run` entries.
    fn tiles(&self, shader: &mut Shader, run: u32, to: Option<Slot>) -> Dim {
        let (kernel, tile, words) = (shader.kernel(), self.tile(), self.words);
        let counts = [div_ceil(&self.length, run), self.lines.clone()];
        let runs: Dim = counts.iter().product();
        shader.declare(&format!("var<workgroup> tile: array<vec{words}<u32>, {tile}>;"));
        // For a place in the tile: its line, the start of its run, and whether that run exists.
        let find = |shader: &mut Shader, place: &str| {
            let nth = shader.snapshot(&format!("group * {}u + {place} / {run}u", tile / run));
            let (nth, exists) = shader.clamp(&nth, &runs, tile / run);
            let digits = shader.digits(&nth, &counts);
            (digits[1].clone(), shader.bind(format!("{} * {run}u", digits[0])), exists)
        };

        let place = shader.open_shared_loop(tile);
        let (line, start, _) = find(shader, &place);
        let position = shader.snapshot(&format!("{start} + {place} % {run}u"));
        let (position, is_inside) = shader.clamp(&position, &self.length, run);
        let point = shader.locate(&Point::origin(kernel), self.sort.axes[0], &line, 1);
        let point = shader.locate(&point, self.sort.axes[1], &position, 1);
        let key = shader.evaluate(&[point], self.sort.key).remove(0);
        let entry = match words {
            2 => format!("vec2({position}, bitcast<u32>({key}) ^ 0x80000000u)"),
            _ => format!("vec4({position}, {key}.x, {key}.y ^ 0x80000000u, 0u)"),
        };
        let is_inside = is_inside.as_deref().unwrap_or("true");
        shader.line(&format!(
            "tile[{place}] = select(vec{words}(0xffffffffu), {entry}, {is_inside});"
        ));
        shader.close();

        // Two sorted halves are first compared in mirror image, so that every comparison faces one way.
        shader.open(&format!("for (var half = 1u; half < {run}u; half *= 2u)"));
        shader.open("for (var apart = half; apart > 0u; apart /= 2u)");
        shader.line("workgroupBarrier();");
        let pair = shader.open_shared_loop(tile / 2);
        let low = shader.snapshot(&format!("2u * {pair} - ({pair} & (apart - 1u))"));
        let high =
            shader.snapshot(&format!("{low} ^ select(apart, 2u * apart - 1u, apart == half)"));
        let [a, b] = [&low, &high].map(|place| shader.snapshot(&format!("tile[{place}]")));
        shader.line(&format!(
            "if {} {{ tile[{low}] = {b}; tile[{high}] = {a}; }}",
            self.less(shader, &b, &a)
        ));
        (0..3).for_each(|_| shader.close());
        shader.line("workgroupBarrier();");

        let place = shader.open_shared_loop(tile);
        let (line, start, exists) = find(shader, &place);
        let (rank, length) =
            (shader.snapshot(&format!("{place} % {run}u")), shader.dim(&self.length));
        let entry = shader.snapshot(&format!("tile[{place}]"));
        shader.when(&[&exists, &Some(format!("{start} + {rank} < {length}"))], |shader| {
            self.place(shader, &entry, [&line, &start, &rank], &format!("{run}u"), to);
        });
        shader.close();
        div_ceil(&runs, tile / run)
    }

    /// Merges runs that start `width` apart.
    fn merge(&self, shader: &mut Shader, width: i64, from: Slot, to: Option<Slot>) -> Dim {
        // As an argument, the width lets the passes over a named length share their shader.
        let apart = self.length.at_most(width);
        let held = self.sort.wanted.at_most(apart.clone());
        let counts =
            [held.clone(), (&self.length + width - 1).floor_div(width), self.lines.clone()];
        let tasks: Dim = counts.iter().product();
        let task = shader.bind(format!("group * {}u + thread", shader.threads));
        let end = shader.dim(&tasks);
        let [nth, run, line] = shader.digits(&task, &counts).try_into().expect("three counts");
        let [apart, held, length] = [&apart, &held, &self.length].map(|dim| shader.dim(dim));
        let read = |shader: &mut Shader, at: &str| {
            let read =
                shader.read(from, &self.bytes(), self.words, &format!("{line} * {length} + {at}"));
            shader.snapshot(&read)
        };
        shader.open(&format!("if {task} < {end} && {run} * {apart} + {nth} < {length}"));
        let entry = read(shader, &format!("{run} * {apart} + {nth}"));
        let others = Vec::from_iter((1..WAYS).map(|other| {
            let start = shader.snapshot(&format!("min(({run} ^ {other}u) * {apart}, {length})"));
            (
                shader.snapshot(&format!("min({held}, {length} - {start})")),
                start,
                shader.variable("0u"),
            )
        }));
        shader.open(&format!(
            "for (var leap = 1u << firstLeadingBit({held}); leap > 0u; leap /= 2u)"
        ));
        for (size, start, lesser) in &others {
            let tried = shader.snapshot(&format!("{lesser} + leap"));
            let other = read(shader, &format!("{start} + min({tried}, {size}) - 1u"));
            shader.line(&format!(
                "if {tried} <= {size} && {} {{ {lesser} = {tried}; }}",
                self.less(shader, &other, &entry)
            ));
        }
        shader.close();
        let rank = others.iter().fold(nth, |rank, (.., lesser)| format!("{rank} + {lesser}"));
        let (rank, start) = (
            shader.snapshot(&rank),
            shader.snapshot(&format!("({run} & ~{}u) * {apart}", WAYS - 1)),
        );
        let merged = shader.dim(&self.length.at_most(width * i64::from(WAYS)));
        self.place(shader, &entry, [&line, &start, &rank], &merged, to);
        shader.close();
        div_ceil(&tasks, shader.threads) * (&self.length - width).at_least(0).at_most(1)
    }

    /// Writes `entry`, if it is wanted, at its rank in a run of up to `width`. If that run is the whole
    /// line, its position is a result.
    fn place(
        &self,
        shader: &mut Shader,
        entry: &str,
        [line, start, rank]: [&str; 3],
        width: &str,
        to: Option<Slot>,
    ) {
        let (Sort { wanted, output, .. }, length) = (self.sort, shader.dim(&self.length));
        let (bytes, wanted) = (&self.lines * wanted * 8, shader.dim(wanted));
        shader.open(&format!("if {rank} < {wanted}"));
        if to.is_none() || self.length.known().is_none() {
            let position = [format!("{entry}.x"), "0u".to_owned()];
            let write =
                shader.write(*output, &bytes, &format!("{line} * {wanted} + {rank}"), &position);
            shader.line(&format!("if {length} <= {width} {{ {write} }}"));
            shader.keep_unwritten(*output);
        }
        if let Some(to) = to {
            let words = Vec::from_iter(
                ["x", "y", "z", "w"][..self.words as usize]
                    .iter()
                    .map(|part| format!("{entry}.{part}")),
            );
            let write = shader.write(
                to,
                &self.bytes(),
                &format!("{line} * {length} + {start} + {rank}"),
                &words,
            );
            shader.line(&format!("if {length} > {width} {{ {write} }}"));
        }
        shader.close();
    }
}
