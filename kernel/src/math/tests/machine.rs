//! A scalar interpreter of expanded bodies, in the manner of several kinds of device.

use pleach_graph::{BinaryOp, Dim, Scalar, UnaryOp};

use crate::{Body, Form, Guard, Index, Inst, Kernel, Operand, Store, Ty, Value};

/// The liberties that a device takes.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub fuses: bool,
    /// It flushes subnormal results, and divides and takes roots through a reciprocal.
    pub is_shader: bool,
    /// It has its own `exp`, which rounds the argument as a shader's does.
    pub has_exp: bool,
}

pub const MACHINES: [Machine; 4] = [
    Machine { fuses: true, is_shader: false, has_exp: false },
    Machine { fuses: false, is_shader: false, has_exp: false },
    Machine { fuses: true, is_shader: true, has_exp: true },
    Machine { fuses: false, is_shader: true, has_exp: false },
];

/// A kernel that stores what `compute` makes of one element of each of two inputs.
pub fn kernel(ty: Ty, compute: impl Fn(&mut Body, Value, Value) -> Value) -> Kernel {
    let mut body = Body::default();
    let [x, y] = [0, 1]
        .map(|input| body.push(Inst::Load { ty, input, index: Index::ZERO, guard: Guard::new() }));
    let value = compute(&mut body, x, y);
    let operand = Operand { dtype: ty.dtype(), elements: Dim::ONE, constant: false };
    Kernel {
        inputs: vec![operand.clone(); 2],
        outputs: vec![operand],
        fault_output: None,
        axes: Vec::new(),
        body,
        stores: vec![Store { output: 0, index: Index::ZERO, value, combine: None }],
        form: Form::MapReduce,
    }
}

impl Machine {
    pub fn expand(self, kernel: &Kernel) -> Kernel {
        kernel.expand_math(&|inst, _| self.has_exp && matches!(inst, Inst::Unary(UnaryOp::Exp, _)))
    }

    /// What an expanded kernel stores.
    pub fn run(self, kernel: &Kernel, inputs: [Scalar; 2]) -> Scalar {
        let body = &kernel.body;
        let mut words: Vec<u64> = Vec::with_capacity(body.len());
        for (value, inst) in body.iter() {
            let (ty, word) = (body.ty(value), |at: Value| words[at.index()]);
            let scalar = |at: Value| body.ty(at).scalar(word(at));
            let float = |at: Value| scalar(at).to_f64();
            let next = match *inst {
                Inst::Const(_, bits) => bits,
                Inst::Load { input, .. } => ty.bits(inputs[input]),
                Inst::Bitcast(_, a) => word(a),
                Inst::Convert(_, a) => ty.bits(scalar(a)),
                Inst::Select(condition, a, b) => {
                    assert_eq!((body.ty(condition), body.ty(b)), (Ty::Bool, ty));
                    word(if word(condition) == 1 { a } else { b })
                }
                Inst::Unary(op, a) => ty.bits(self.unary(op, ty, scalar(a))),
                Inst::Binary(op, a, b) => {
                    assert_eq!(body.ty(a), body.ty(b));
                    ty.bits(match (scalar(a), scalar(b)) {
                        (Scalar::Int(a), Scalar::Int(b)) => Scalar::Int(on_integers(op, ty, a, b)),
                        (a, b) => self.on_floats(op, ty, a.to_f64(), b.to_f64()),
                    })
                }
                Inst::Fma(a, b, c) => ty.bits(Scalar::Float(self.fma(ty, [a, b, c].map(float)))),
                _ => panic!("{inst} is in no expansion"),
            };
            words.push(next);
        }
        let result = kernel.stores[0].value;
        body.ty(result).scalar(words[result.index()])
    }

    fn round(self, ty: Ty, value: f64) -> f64 {
        let (rounded, is_subnormal) = match ty {
            Ty::F32 => ((value as f32).into(), (value as f32).is_subnormal()),
            _ => (value, value.is_subnormal()),
        };
        if is_subnormal && self.is_shader { 0f64.copysign(value) } else { rounded }
    }

    fn fma(self, ty: Ty, [a, b, c]: [f64; 3]) -> f64 {
        let sum = match (self.fuses, ty) {
            (true, Ty::F32) => (a as f32).mul_add(b as f32, c as f32).into(),
            (true, _) => a.mul_add(b, c),
            (false, _) => self.round(ty, a * b) + c,
        };
        self.round(ty, sum)
    }

    fn unary(self, op: UnaryOp, ty: Ty, a: Scalar) -> Scalar {
        match (op, a) {
            (UnaryOp::Not, Scalar::Int(a)) if ty == Ty::Bool => Scalar::Int(1 - a),
            (UnaryOp::Not, Scalar::Int(a)) => Scalar::Int(!a),
            (UnaryOp::Abs, Scalar::Int(a)) => Scalar::Int(a.wrapping_abs()),
            (UnaryOp::IsNan, Scalar::Float(a)) => Scalar::Int(a.is_nan().into()),
            (UnaryOp::Neg, Scalar::Float(a)) => Scalar::Float(-a),
            (UnaryOp::Abs, Scalar::Float(a)) => Scalar::Float(a.abs()),
            (UnaryOp::Floor, Scalar::Float(a)) => Scalar::Float(a.floor()),
            (UnaryOp::Round, Scalar::Float(a)) => Scalar::Float(a.round_ties_even()),
            (UnaryOp::Sqrt, Scalar::Float(a)) if self.is_shader => {
                Scalar::Float(1.0 / self.round(ty, 1.0 / a.sqrt()))
            }
            (UnaryOp::Sqrt, Scalar::Float(a)) => Scalar::Float(a.sqrt()),
            (UnaryOp::Exp, Scalar::Float(a)) if self.has_exp => {
                Scalar::Float(self.round(ty, self.round(ty, a * std::f64::consts::LOG2_E).exp2()))
            }
            _ => panic!("{op} of {a} is in no expansion"),
        }
    }

    fn on_floats(self, op: BinaryOp, ty: Ty, a: f64, b: f64) -> Scalar {
        let exact = match op {
            BinaryOp::Add => a + b,
            BinaryOp::Sub => a - b,
            BinaryOp::Mul => a * b,
            BinaryOp::Div if self.is_shader => a * self.round(ty, 1.0 / b),
            BinaryOp::Div => a / b,
            BinaryOp::Max | BinaryOp::Min if a.is_nan() || b.is_nan() => f64::NAN,
            BinaryOp::Max => a.max(b),
            BinaryOp::Min => a.min(b),
            _ => return Scalar::Int(compare(op, a, b)),
        };
        Scalar::Float(self.round(ty, exact))
    }
}

fn on_integers(op: BinaryOp, ty: Ty, a: i64, b: i64) -> i64 {
    let shifts_out = !(0..8 * ty.dtype().size() as i64).contains(&b);
    match op {
        BinaryOp::Add => a.wrapping_add(b),
        BinaryOp::Sub => a.wrapping_sub(b),
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::Max => a.max(b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::Shl if shifts_out => 0,
        BinaryOp::Shl => a << b,
        BinaryOp::Shr => a >> if shifts_out { 63 } else { b },
        _ => compare(op, a, b),
    }
}

fn compare<T: PartialOrd>(op: BinaryOp, a: T, b: T) -> i64 {
    i64::from(match op {
        BinaryOp::Eq => a == b,
        BinaryOp::Ne => a != b,
        BinaryOp::Lt => a < b,
        BinaryOp::Le => a <= b,
        _ => panic!("{op} is in no expansion"),
    })
}
