// Command muster runs a member of a muster cluster, and is its command-line client.
package main

import (
	"context"
	"os"

	"github.com/muster/muster/internal/cli"
	"github.com/muster/muster/internal/heap"
)

func main() {
	heap.Pace()
	os.Exit(cli.Main(context.Background(), cli.Arguments(os.Args), os.Stdin, os.Stdout, os.Stderr))
}
