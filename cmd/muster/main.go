// Command muster runs a member of a muster cluster, and is its command-line client.
package main

import (
	"context"
	"io"
	"os"

	"google.golang.org/grpc/grpclog"

	"github.com/muster/muster/internal/cli"
	"github.com/muster/muster/internal/util/gcpace"
)

func main() {
	gcpace.Start()
	// The JSON gateway would copy a bad request's text to stderr, raw and whatever the log flags say.
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard))
	os.Exit(cli.Main(context.Background(), cli.Arguments(os.Args), os.Stdin, os.Stdout, os.Stderr))
}
