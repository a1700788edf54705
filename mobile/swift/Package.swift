// swift-tools-version:5.9
// `make xcframework` builds CExCubecl.xcframework beside this file.
import PackageDescription

let package = Package(
    name: "ExCubecl",
    platforms: [.iOS(.v14), .macOS(.v11)],
    products: [.library(name: "ExCubecl", targets: ["ExCubecl"])],
    targets: [
        .binaryTarget(name: "CExCubecl", path: "CExCubecl.xcframework"),
        .target(
            name: "ExCubecl",
            dependencies: ["CExCubecl"],
            // For a library built with the feature `gpu`.
            linkerSettings: ["CoreGraphics", "Foundation", "Metal", "QuartzCore"].map { .linkedFramework($0) }
        ),
    ]
)
