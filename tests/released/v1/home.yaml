{filesystem: {read: [/usr], home: agent}, network: {}, process: {}, inference: {}}
