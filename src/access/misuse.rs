//! Programs that must not compile.

/// Reading a buffer that a get is filling:
/// ```compile_fail,E0502
/// fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
///     let mut buffer = [0];
///     world.scope(|scope| {
///         scope.get(window.at(0, 0)?, &mut buffer)?;
///         println!("{}", buffer[0]);
///         Ok(())
///     })
/// }
/// ```
///
/// Changing one that a put is reading, even after forgetting the handle:
/// ```compile_fail,E0506
/// fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
///     let mut buffer = [0];
///     world.scope(|scope| {
///         std::mem::forget(scope.put(window.at(0, 0)?, &buffer)?);
///         buffer[0] = 1;
///         Ok(())
///     })
/// }
/// ```
///
/// A buffer that dies before the scope has drained:
/// ```compile_fail,E0597
/// fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
///     world.scope(|scope| {
///         let mut buffer = [0];
///         scope.get(window.at(0, 0)?, &mut buffer).map(drop)
///     })
/// }
/// ```
///
/// A get into a shared reference:
/// ```compile_fail,E0277
/// fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
///     world.get(window.at(0, 0)?, &[0])
/// }
/// ```
///
/// An element that is not plain data:
/// ```compile_fail,E0277
/// fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
///     world.allocate::<bool>(1).map(drop)
/// }
/// ```
///
/// Using a window while its elements are lent:
/// ```compile_fail,E0502
/// fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
///     let mut window = world.allocate::<u8>(1)?;
///     world.with_local(&mut window, |_| world.put_value(window.at(0, 0)?, 1))?
/// }
/// ```
///
/// Keeping the lent elements:
/// ```compile_fail,E0521
/// fn misuse(world: &farspan::Team, window: &farspan::Window<u8>) -> farspan::Result<()> {
///     let mut window = world.allocate::<u8>(1)?;
///     let mut kept = None;
///     world.with_local(&mut window, |own| kept = Some(own))
/// }
/// ```
struct Misuse;
