// Command compare is "make bench". It runs muster and its peers on this machine
// in alternating pairs, and prints the median of each figure and of each ratio.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"slices"

	"github.com/muster/muster/internal/util/gcpace"
	"github.com/muster/muster/internal/util/interrupt"
)

// settings are what every trial needs to know.
type settings struct {
	muster, etcd, python string
	logStore             string
	dir                  string
}

func main() {
	gcpace.Start() // as in "muster bench", whose load this process makes
	log.SetFlags(log.Ltime)
	if err := compare(); err != nil {
		log.Fatal(err)
	}
}

func compare() error {
	var s settings
	flag.StringVar(&s.muster, "muster", "muster", "the muster program")
	flag.StringVar(&s.etcd, "etcd", "etcd", "the etcd program")
	flag.StringVar(&s.python, "python", "python3", "a Python that has torch")
	flag.StringVar(&s.logStore, "log-store", "wal", "muster's log store")
	pairs := flag.Int("pairs", 3, "pairs of runs for each trial; the long trials run once")
	only := flag.String("only", "", "run only the trials whose names match this `regexp`")
	chart := flag.String("chart", "", "also draw the ratios in this SVG `file`")
	flag.Parse()
	chosen, err := regexp.Compile(*only)
	if err != nil {
		return err
	}
	if s.dir, err = os.MkdirTemp("", "muster-bench-"); err != nil {
		return err
	}
	defer os.RemoveAll(s.dir)
	ctx, stop := interrupt.Context(context.Background())
	defer stop()

	var rows []row
	fmt.Print(tableHead)
	for _, t := range trials {
		if !chosen.MatchString(t.name) {
			continue
		}
		measured, err := t.repeat(ctx, s, max(*pairs, 1))
		if err != nil {
			return fmt.Errorf("%s: %w", t.name, err)
		}
		for _, r := range measured {
			fmt.Println(r)
		}
		rows = append(rows, measured...)
	}
	if *chart == "" {
		return nil
	}
	return os.WriteFile(*chart, drawChart(rows), 0o644)
}

// trial is one experiment. It yields one number for each of its figures, on
// muster's side and, if it names a peer, on the peer's.
type trial struct {
	name    string
	peer    string
	figures []figure
	// long trials run one pair only.
	long bool
	run  func(ctx context.Context, side side) ([]float64, error)
}

// side is one half of a pair.
type side struct {
	settings
	peer bool
}

func (t trial) repeat(ctx context.Context, s settings, pairs int) ([]row, error) {
	if t.long {
		pairs = 1
	}
	rows := make([]row, len(t.figures))
	for i, f := range t.figures {
		rows[i] = row{figure: f, peer: t.peer}
	}
	order := []bool{false, true}
	if t.peer == "" {
		order = order[:1]
	}
	for range pairs {
		for _, peer := range order {
			values, err := t.runOnce(ctx, side{s, peer})
			if err != nil {
				return nil, err
			}
			for i, value := range values {
				rows[i].add(peer, value)
			}
		}
		// The side that runs first has a less busy disk.
		slices.Reverse(order)
	}
	return rows, nil
}

func (t trial) runOnce(ctx context.Context, s side) (values []float64, err error) {
	if s.dir, err = os.MkdirTemp(s.dir, ""); err != nil {
		return nil, err
	}
	defer os.RemoveAll(s.dir)
	values, err = t.run(ctx, s)
	who := "muster"
	if s.peer {
		who = t.peer
	}
	log.Printf("%s, %s: %.5g", t.name, who, values)
	return values, err
}
