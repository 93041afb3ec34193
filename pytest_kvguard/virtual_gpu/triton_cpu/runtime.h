/* What kernels and the runtime share. It includes no header, because every build would have to read that. */

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef float f32;
typedef double f64;

union argument { u64 integer; f64 real; };

#define TILE static __attribute__((aligned(64)))

static inline u32 bits_of_f32(f32 value) { return (union { f32 value; u32 bits; }){value}.bits; }
static inline u64 bits_of_f64(f64 value) { return (union { f64 value; u64 bits; }){value}.bits; }
static inline f32 f32_from_bits(u32 bits) { return (union { u32 bits; f32 value; }){bits}.value; }
static inline f64 f64_from_bits(u64 bits) { return (union { u64 bits; f64 value; }){bits}.value; }
static inline f32 f32_from_e8m0(u8 bits) {
  return f32_from_bits(bits == 255 ? 0x7fc00000 : bits ? (u32)bits << 23 : 1 << 22);
}
static inline f32 f32_from_e2m1(u8 bits) {
  return (bits & 8 ? -0.5f : 0.5f) * (0xc8643210 >> (bits & 7) * 4 & 15);  /* each digit is twice a magnitude */
}

/* Above its address, a pointer holds the number of the extent that it was made from. So it keeps its bounds
 * through any arithmetic, loop or choice. Among the lanes of an access, 0 is one that is masked off. */
#define ADDRESS_BITS 48
#define ADDRESS_OF(pointer) ((pointer) & ((1UL << ADDRESS_BITS) - 1))

/* A site is an op that can stop its kernel. These do if a pointer is out of bounds. */
void *kvguard_checked(i32 site, u64 pointer, u64 size);
#define DECLARE_ACCESS(bits)                                                       \
  void kvguard_load_##bits(i32 site, void *tile, const u64 *lanes, i64 count);     \
  void kvguard_store_##bits(i32 site, const void *tile, const u64 *lanes, i64 count);
DECLARE_ACCESS(8) DECLARE_ACCESS(16) DECLARE_ACCESS(32) DECLARE_ACCESS(64)

u64 kvguard_pointer_to(u64 address);
__attribute__((noreturn)) void kvguard_stop(i32 site, u64 pointer);

#define DECLARE_NARROW(name, held)                                   \
  void kvguard_widen_##name(f32 *out, const held *in, i64 count);    \
  void kvguard_round_##name(held *out, const f32 *in, i64 count);    \
  void kvguard_truncate_##name(held *out, const f32 *in, i64 count);
DECLARE_NARROW(f16, u16) DECLARE_NARROW(bf16, u16) DECLARE_NARROW(f8E4M3FN, u8) DECLARE_NARROW(f8E5M2, u8)
void kvguard_truncate_f32(f32 *out, const f64 *in, i64 count);

void kvguard_exp(f32 *out, const f32 *in, i64 count);
void kvguard_exp2(f32 *out, const f32 *in, i64 count);
void kvguard_dot(f32 *total, const f32 *left, const f32 *right, i64 rows, i64 columns, i64 depth);
