name: Hardware result
description: Tell us how hf-anydevice did on a real device, whether it passed or not.
title: "Result: "
body:
  - type: input
    id: device
    attributes:
      label: Device and system
      placeholder: Apple M2 Pro, 16 GB, macOS 15.2
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: Output of `hf-anydevice doctor`
      render: text
    validations:
      required: true
  - type: textarea
    id: result
    attributes:
      label: Conformance result
      description: >-
        Run `hf-anydevice conformance run --suite smoke --suite fixes --suite runtime`, and drop the JSON file from
        `conformance-results/` here. It holds no user name, host name or home path.
    validations:
      required: true
  - type: textarea
    id: more
    attributes:
      label: Anything else
      description: The output of `hf-anydevice bench`, or a script that still goes wrong.
